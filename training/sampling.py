"""A differentiable sampling loop over a batch in which each image has its own steps."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dcw_core.controller.network import Controller
from dcw_core.controller.step_features import StepFeatures, compute_step_features
from dcw_core.controller.terms import (
    build_pyramid,
    get_band_features,
    stack_terms,
    sum_weighted_bands,
    update_differences,
)

from .guidance import Denoise
from .randomness import broadcast_per_image

# (step, noise estimate, prediction and its differences) to the change of the prediction.
Correction = Callable[[StepFeatures, Tensor, Sequence[Tensor]], Tensor]


class Grid(NamedTuple):
    """A run's steps, and the noise that a stochastic sampler follows along them.

    Attributes:
        angles: [batch, steps + 1].
        log_retention: [batch, steps + 1], the log of the share of the first noise that is left.
        noise_path: [batch, steps + 1, ...], the noise at each angle. None if it never changes.
    """

    angles: Tensor
    log_retention: Tensor
    noise_path: Tensor | None = None

    @property
    def noise_retention(self) -> Tensor:
        return self.log_retention.diff().exp()

    def select(self, indices: Tensor) -> "Grid":
        """The grid at `indices`, which are [steps + 1] or [batch, steps + 1]."""
        rows = torch.arange(len(self.angles), device=indices.device)[:, None]
        noise_path = None if self.noise_path is None else self.noise_path[rows, indices]
        return Grid(self.angles[rows, indices], self.log_retention[rows, indices], noise_path)


def sample(denoise: Denoise, x: Tensor, grid: Grid, correction: Correction | None) -> Tensor:
    """Take Euler steps, ancestral ones if `grid` has a noise path, and correct each."""
    retention, differences = grid.noise_retention, list[Tensor]()
    steps = compute_step_features(grid.angles, retention)
    sines, cosines = grid.angles.sin(), grid.angles.cos()
    for index, step in enumerate(map(StepFeatures, *steps)):
        denoised = target = denoise(x, grid.angles[:, index])
        noise = x - broadcast_per_image(cosines[:, index]) * denoised
        carried = retention[:, index] * sines[:, index + 1] / sines[:, index]
        if correction is not None:
            differences = update_differences(denoised, differences, step.history_scales)
            target = denoised + correction(step, noise, differences)
        signal = cosines[:, index + 1] - carried * cosines[:, index]
        x = broadcast_per_image(carried) * x + broadcast_per_image(signal) * target
        if (path := grid.noise_path) is not None:
            fresh = path[:, index + 1] - broadcast_per_image(retention[:, index]) * path[:, index]
            x = x + broadcast_per_image(sines[:, index + 1]) * fresh
    return x


def build_adams_correction(order: int) -> Correction:
    """The Adams-Bashforth method of `order` 2 to 4. Its step to σ = 0 is Euler's."""

    def correct(step: StepFeatures, noise: Tensor, differences: Sequence[Tensor]) -> Tensor:
        weights = step.term_scales.T[1:order] * (step.term_scales[:, 0] > 0)
        parts = (
            broadcast_per_image(w) * term for w, term in zip(weights, differences[1:], strict=False)
        )
        return sum(parts, torch.zeros_like(noise))

    return correct


def build_learned_correction(
    controller: Controller, level_count: int, weight_log: list[Tensor]
) -> Correction:
    """The controller's correction. Each step's weights are appended to `weight_log`."""

    def correct(step: StepFeatures, noise: Tensor, differences: Sequence[Tensor]) -> Tensor:
        pyramid = build_pyramid(stack_terms(noise, differences), (2, 2), level_count)
        weight_log.append(controller(step, get_band_features(pyramid)))
        return sum_weighted_bands(pyramid, weight_log[-1], (2, 2))

    return correct
