"""The step in progress, and the calls of the corrector as it begins and ends."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dcw_core import Corrector
from .call_stack import CallSite
from .samplers import UncorrectableSamplerError
from .sigma_tracker import SigmaTracker


@dataclass
class OpenStep:
    """A step from its first model call on. That call's input is a weak reference."""

    model_input: weakref.ref[Tensor]
    call_stack: list[CallSite]
    call_count: int = 0
    is_begun: bool = False
    is_reported: bool = False


class StepTracker:
    """Counts one run's steps. `sigma` is where `step`, or the next step, starts."""

    def __init__(
        self,
        sampler: Any,
        sigmas: Tensor,
        corrector: Corrector,
        get_mask: Callable[[float], Tensor | None],
    ) -> None:
        self.sampler, self._corrector, self._get_mask = sampler, corrector, get_mask
        self.sigma_tracker = SigmaTracker(sigmas)
        self.sigma = self.sigma_tracker.get_sigma(0)
        self.step: OpenStep | None = None
        self.step_count = 0
        self._denoised: Tensor
        # Two for each corrected step: of the correction, and of the state.
        self._squared_norms: list[Tensor] = []

    @property
    def corrected_step_count(self) -> int:
        return len(self._squared_norms) // 2

    def get_next_sigma(self, reported_sigma: Any) -> float:
        return self.sigma_tracker.get_sigma(self.step_count + 1, reported_sigma)

    def begin_step(self, step: OpenStep, x: Tensor, denoised: Tensor) -> None:
        # Some loops build their next state in the prediction's own tensor.
        step.is_begun, self._denoised = True, denoised.clone()
        self._corrector.begin(self._denoised, self.sigma, x)

    def end_step(self, x: Tensor, sigma_next: float) -> Tensor:
        """Return the corrected state as a new tensor, or `x` itself if the step is skipped."""
        if self._denoised.shape != x.shape:  # lcm_upscale enlarges its state between steps.
            enlarged = F.interpolate(self._denoised, x.shape[2:], mode="nearest-exact")
            self._corrector.begin(enlarged, self.sigma)
        del self._denoised
        corrected = self._corrector.end(x, sigma_next, self._get_mask(self.sigma))
        if corrected is not x:
            # Dot products take half the time of norms on a CPU.
            change, state = (corrected - x).flatten().float(), x.flatten().float()
            self._squared_norms += change.dot(change), state.dot(state)
        self.sigma, self.step = sigma_next, None
        self.step_count += 1
        return corrected

    def get_max_relative_change(self) -> float:
        """It synchronises the device, as ComfyUI does next for the run's result."""
        if not self._squared_norms:
            return 0.0
        changes, states = torch.stack(self._squared_norms).cpu().view(-1, 2).T
        return float((changes / states.where(states != 0, 1)).max().sqrt())

    def reject_sampler(self, reason: str) -> NoReturn:
        raise UncorrectableSamplerError(self.sampler, reason)
