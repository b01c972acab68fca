"""The interface of the loop adapters."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from ..call_stack import CallSite
from ..step_tracker import OpenStep, StepTracker

COPIES_ONLY_REASON = "it exposes only copies of its state"
# The argument of a sampler's `callback`: `x`, `i` and `denoised`, and often `sigma`.
StepReport = dict[str, Any]


class LoopAdapter(ABC):
    """Ends the steps of the loop that calls the model from `site`."""

    def __init__(self, tracker: StepTracker, site: CallSite) -> None:
        self.tracker, self.site = tracker, site

    def is_call_from_loop(self, call_stack: list[CallSite]) -> bool:
        """Whether a call comes from this loop, and not from the next in a chain of samplers."""
        return any(site.code is self.site.code for site in call_stack)

    @abstractmethod
    def prepare_input(self, x: Tensor, sigma: Tensor, call_stack: list[CallSite]) -> Tensor:
        """The input for a model call. If that call starts a step, this ends the open one."""

    def finish_call(self) -> None:  # noqa: B027
        """The model returned from the call that `prepare_input` prepared."""

    @abstractmethod
    def handle_report(self, step: OpenStep, report: StepReport) -> None:
        """The sampler reported its progress while `step` was open."""

    def finish_run(self, result: Tensor) -> Tensor:
        """End the last step in the sampler's `result`."""
        return self.tracker.end_step(result, self.tracker.sigma_tracker.sigmas[-1])


def have_equal_values(tensor: Tensor, other: Tensor | None) -> bool:
    """To the precision of `tensor`. It synchronises with the device."""
    return other is not None and torch.equal(tensor, other.to(tensor))
