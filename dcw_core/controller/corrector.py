"""The default's corrector: it replaces each step by an Euler step with learned weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ..conditions import Conditions
from ..correction import Corrector
from ..dry_run import SamplerProfile
from ..layout import LatentLayout, Stream
from ..tensors import copy_to_device, to_compute_dtype, validate_tensors
from ..wavelets import resolve_dims
from .network import load_controller
from .step_features import StepFeatures, compute_step_features
from .terms import (
    build_pyramid,
    get_band_features,
    stack_terms,
    sum_weighted_bands,
    update_differences,
)


class LearnedEulerCorrector(Corrector):
    """Weights each step's terms, per image and stream, from their own statistics.

    A deterministic sampler's result is discarded for Euler's. A stochastic sampler's result keeps
    its injected noise, and loses only its own extrapolation. No step synchronises the device.
    """

    def __init__(
        self,
        sigmas: Sequence[float],
        conditions: Conditions,
        profile: SamplerProfile,
        strength: float,
        layout: LatentLayout,
    ) -> None:
        super().__init__()
        self._conditions, self._profile, self._strength = conditions, profile, strength
        self._layout, self._steps = layout, list(pairwise(sigmas))
        angles = torch.tensor([[conditions.get_noise_angle(sigma) for sigma in sigmas]])
        self._features = compute_step_features(angles, torch.tensor([profile.noise_retention]))
        self._sampler_weights = _get_sampler_weights(profile, self._features)
        self._streams = [_StreamCorrector(stream) for stream in layout.streams]
        self._denoised: Tensor | None = None
        self._start: Tensor | None = None

    def begin(self, denoised: Tensor, sigma: float, x: Tensor | None = None) -> None:
        self._denoised, self.sigma = to_compute_dtype(denoised, denoised), sigma
        if x is not None:
            validate_tensors(x=x, denoised=denoised)
            self._start = x.detach().to(self._denoised.dtype, copy=True)

    def end(self, x: Tensor, sigma_next: float, mask: Tensor | None = None) -> Tensor:
        denoised, start, sigma = self._denoised, self._start, self.sigma
        if denoised is None:
            raise RuntimeError("No step has begun. Call begin first.")
        validate_tensors(x=x, denoised=denoised)
        self._denoised = self._start = None
        index, state = self._steps.index((sigma, sigma_next)), to_compute_dtype(x, denoised)
        retention = self._profile.noise_retention[index]
        conditions = self._conditions
        state_factor, denoised_factor = conditions.get_euler_coefficients(
            sigma, sigma_next, retention
        )
        if start is None:  # Invert Euler's step, which is exact for a deterministic first step.
            start = torch.sub(state, denoised, alpha=denoised_factor).div_(max(state_factor, 1e-6))

        noise = torch.sub(start, denoised, alpha=conditions.get_signal_scale(sigma))
        noise /= conditions.get_state_std(sigma)
        with torch.autocast(noise.device.type, enabled=False):
            change = self._compute_change(index, noise, denoised, mask)
        if self._profile.prediction_weights is None:
            corrected = start.mul_(state_factor).add_(change.add_(denoised), alpha=denoised_factor)
        else:
            corrected = torch.add(state, change, alpha=denoised_factor)
        if mask is not None:
            corrected = torch.lerp(state, corrected, self._strength * mask.to(state))
        elif self._strength != 1:
            corrected = torch.lerp(state, corrected, self._strength)
        return corrected.to(x.dtype)

    def _compute_change(
        self, index: int, noise: Tensor, denoised: Tensor, mask: Tensor | None
    ) -> Tensor:
        """Return what to add to the prediction, for Euler's step to end at the exact solution."""
        if self._sampler_weights.device != (device := noise.device):
            self._sampler_weights = copy_to_device(self._sampler_weights, device)
            self._features = StepFeatures(*(copy_to_device(f, device) for f in self._features))
        step = StepFeatures(*(field[index] for field in self._features))
        inputs = [noise, denoised] + ([] if mask is None else [mask.to(noise).expand_as(noise)])
        changes = []
        for stream, *parts in zip(self._streams, *map(self._layout.split, inputs), strict=True):
            change, weights = stream.compute_change(step, self._sampler_weights[index], *parts)
            changes.append(change)
            self.applied_weights.setdefault(self._steps[index], self._strength * weights.mean(0).T)
        return self._layout.merge(changes)


@dataclass
class _StreamCorrector:
    """Holds one stream's last prediction and its backward differences."""

    stream: Stream
    differences: Sequence[Tensor] = ()

    def compute_change(
        self,
        step: StepFeatures,
        sampler_weights: Tensor,
        noise: Tensor,
        denoised: Tensor,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the stream's weighted sum of terms, and the weights as [batch, band, term]."""
        controller = load_controller(noise.device)
        has_bands = self.stream.dims != ()
        axes = resolve_dims(self.stream.dims if has_bands else (-1,), noise.shape)
        last_axes, level_count = tuple(range(-len(axes), 0)), controller.level_count * has_bands
        block, shape = (len(axes), 2), noise.movedim(axes, last_axes).shape
        batch_size = 1 if -noise.ndim in axes else shape[0]
        height, width = shape[-2] if len(axes) == 2 else 1, shape[-1]
        padding = 0, -width % block[1] ** level_count, 0, -height % block[0] ** level_count

        def to_planes(x: Tensor) -> Tensor:
            planes = x.float().movedim(axes, last_axes).reshape(batch_size, -1, height, width)
            return F.pad(planes, padding, "replicate") if any(padding) else planes

        differences = update_differences(to_planes(denoised), self.differences, step.history_scales)
        self.differences = differences[:3]
        terms = stack_terms(to_planes(noise), differences)
        del differences
        masked_pyramid = pyramid = build_pyramid(terms, block, level_count)
        if mask is not None:
            masked_pyramid = build_pyramid(terms * to_planes(mask)[:, None], block, level_count)
        weights = controller(step, get_band_features(masked_pyramid))
        change = sum_weighted_bands(pyramid, weights - sampler_weights, block)[..., :height, :width]
        return change.reshape(shape).movedim(last_axes, axes).to(noise.dtype), weights


def _get_sampler_weights(profile: SamplerProfile, steps: StepFeatures) -> Tensor:
    """Return a stochastic sampler's own extrapolation as weights on the terms, as [step, term]."""
    weights = torch.zeros_like(steps.term_scales[:, 0])
    if profile.prediction_weights is None:
        return weights
    differences: list[Tensor] = []
    for index, row in enumerate(profile.prediction_weights):
        # Each difference, as its weights on this step's prediction and the three before.
        history = [F.pad(difference, (1, -1)) for difference in differences]
        impulse = torch.eye(1, 4).view(1, 1, 1, 4)
        differences = update_differences(impulse, history, steps.history_scales[index])
        count = len(differences)
        basis = torch.stack(differences).flatten(1)[:, :count]
        weights[index, 1:count] = torch.linalg.solve(basis.T, row[:count] / row.sum())[1:]
    return weights
