"""Translates a diffusers scheduler's steps into a corrector's sigmas and states."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..conditions import Conditions
from ..correction import Corrector
from ..dry_run import EULER, Denoise, Sampler

# By class name, the configuration values that a scheduler must have.
_REQUIRED_CONFIG: dict[str, dict[str, bool]] = {
    "EulerDiscreteScheduler": {},
    "EulerAncestralDiscreteScheduler": {},
    "FlowMatchEulerDiscreteScheduler": {},
    "DDIMScheduler": {"thresholding": False, "clip_sample": False},
    "DPMSolverMultistepScheduler": {"thresholding": False},
    "UniPCMultistepScheduler": {"thresholding": False, "predict_x0": True},
}
# diffusers' own substitute for ᾱ = 0, under zero terminal SNR.
_MIN_ALPHA_BAR = 2.0**-24

# (state before the step, clean prediction, state after it) to the corrected state.
CorrectStep = Callable[[Tensor, Tensor, Tensor], Tensor]


def get_unsupported_reason(scheduler: Any) -> str | None:
    """Return why `scheduler` cannot be corrected, or None."""
    name = type(scheduler).__name__
    if name not in _REQUIRED_CONFIG:
        return f"{name} is not supported. Use one of {', '.join(_REQUIRED_CONFIG)}."
    for key, value in _REQUIRED_CONFIG[name].items():
        if scheduler.config[key] != value:
            return f"{name} is supported only with {key}={value}."
    return None


class SchedulerAdapter:
    """A supported scheduler whose timesteps are set.

    A corrector's state is `x0 + σ·noise`, or `(1 - σ)·x0 + σ·noise` on a flow model. DDIM, DPM++
    and UniPC divide the former by √(1 + σ²).

    Attributes:
        sigmas: The σ of each of the scheduler's timesteps, then the final σ.
    """

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        name, config = type(scheduler).__name__, scheduler.config
        is_euler, self._is_ddim = "Euler" in name, name == "DDIMScheduler"
        has_flow_sigmas = not (is_euler or self._is_ddim) and config.use_flow_sigmas
        self.is_flow = name == "FlowMatchEulerDiscreteScheduler" or bool(has_flow_sigmas)
        self._is_variance_preserving = not (is_euler or self.is_flow)
        self._prediction_type = "flow" if self.is_flow else config.prediction_type
        self.sigmas: list[float] = (
            self._compute_ddim_sigmas() if self._is_ddim else scheduler.sigmas.tolist()
        )
        if self.sigmas[-1] == self.sigmas[-2]:  # Some configurations end in a step of length 0.
            self.sigmas.pop()

    def get_conditions(self, **fields: Any) -> Conditions:
        """Return the model's noise range. `fields` are the other fields of Conditions."""
        sigmas = self.sigmas if self.is_flow else _to_sigmas(self.scheduler.alphas_cumprod.flip(0))
        percents = np.linspace(0, 1, len(sigmas))
        return Conditions(
            sigma_max=1.0 if self.is_flow else max(sigmas[0], self.sigmas[0]),
            sigma_min=1 / self.scheduler.config.num_train_timesteps if self.is_flow else sigmas[-1],
            flow=self.is_flow,
            percent_to_sigma=lambda percent: float(np.interp(percent, percents, sigmas)),
            **fields,
        )

    def find_step_index(self, timestep: Tensor) -> int:
        """Return the index in `sigmas` of the step that the scheduler takes next."""
        # The scheduler's counters come first, since a comparison synchronises the device.
        for name in ("step_index", "begin_index"):
            if (index := getattr(self.scheduler, name, None)) is not None:
                return int(index)
        return int(self.scheduler.timesteps.tolist().index(float(timestep)))

    def correct_step(
        self, index: int, model_output: Tensor, sample: Tensor, result: Tensor, correct: CorrectStep
    ) -> Tensor:
        """Return the corrected `result` of step `index`, which the scheduler took from `sample`."""
        sigma, sigma_next = self.sigmas[index : index + 2]
        scale, scale_next = self._get_scale(sigma), self._get_scale(sigma_next)
        state_weight, output_weight = self._get_prediction_weights(sigma)
        start = sample.float() / scale
        denoised = torch.add(start * state_weight, model_output, alpha=output_weight)
        corrected = correct(start, denoised, result.float() / scale_next) * scale_next
        if hasattr(self.scheduler, "last_sample") and sigma_next > 0:
            # UniPC recomputes the next state from `last_sample`, which would drop the correction.
            scale_ratio = (sigma * scale) / (sigma_next * scale_next)
            change = (scale_ratio * (corrected - result)).to(result.dtype)
            self.scheduler.last_sample = self.scheduler.last_sample + change
        return corrected.to(result.dtype)

    def build_sampler(self, first_index: int, step_options: Mapping[str, Any]) -> Sampler:
        """Return the loop from step `first_index` on, for a dry run on a copy of the scheduler."""
        if self._is_ddim and not step_options.get("eta"):
            return EULER

        def run(denoise: Denoise, x: Tensor, sigmas: Sequence[float], probe: Corrector) -> Tensor:
            scheduler = _copy_to_cpu(self.scheduler)
            options = {**step_options, "return_dict": False}
            if "generator" in inspect.signature(scheduler.step).parameters:
                options["generator"] = torch.Generator().manual_seed(0)
            for index, (sigma, sigma_next) in enumerate(pairwise(sigmas), first_index):
                denoised, sample = denoise(x, sigma), x * self._get_scale(sigma)
                state_weight, output_weight = self._get_prediction_weights(sigma)
                model_output = (denoised - state_weight * x) / output_weight
                timestep = scheduler.timesteps[index]
                result = scheduler.step(model_output, timestep, sample, **options)[0]
                probe.begin(denoised, sigma, x)
                x = probe.end(result / self._get_scale(sigma_next), sigma_next)
            return x

        return Sampler(run)

    def _get_scale(self, sigma: float) -> float:
        """Return the scheduler's sample divided by the corrector's state."""
        return 1 / math.hypot(1, sigma) if self._is_variance_preserving else 1.0

    def _get_prediction_weights(self, sigma: float) -> tuple[float, float]:
        """Return the clean prediction's weights on the state and on the model's output."""
        if self._prediction_type in ("epsilon", "flow"):
            return 1.0, -sigma
        if self._prediction_type == "v_prediction":
            return 1 / (1 + sigma**2), -sigma / math.hypot(1, sigma)
        return 0.0, 1.0

    def _compute_ddim_sigmas(self) -> list[float]:
        scheduler, timesteps = self.scheduler, self.scheduler.timesteps.tolist()
        end = timesteps[-1] - scheduler.config.num_train_timesteps // scheduler.num_inference_steps
        final = scheduler.alphas_cumprod[end] if end >= 0 else scheduler.final_alpha_cumprod
        return _to_sigmas(scheduler.alphas_cumprod[timesteps]) + _to_sigmas(final[None])


def _to_sigmas(alpha_bars: Tensor) -> list[float]:
    return (1 / alpha_bars.cpu().double().clamp(min=_MIN_ALPHA_BAR) - 1).sqrt().tolist()


def _copy_to_cpu(scheduler: Any) -> Any:
    clone = copy.deepcopy(scheduler)
    vars(clone).update({k: v.cpu() for k, v in vars(clone).items() if isinstance(v, Tensor)})
    return clone
