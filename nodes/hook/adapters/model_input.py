"""Loops that pass their state to the model, as most do. It is edited in a step's first call."""

from torch import Tensor

from ..call_stack import CallSite
from ..samplers import get_builtin_name
from ..step_tracker import OpenStep, StepTracker
from .base import LoopAdapter, StepReport

_MISSED_STEP_REASON = "it starts its steps from more than one line of code"


class ModelInputAdapter(LoopAdapter):
    """A call from `site` starts a step, or with `reports_after_calls`, any call after a report."""

    def __init__(self, tracker: StepTracker, site: CallSite, *, reports_after_calls: bool) -> None:
        super().__init__(tracker, site)
        self._reports_after_calls = reports_after_calls
        self._reported_index: int | None = None

    def prepare_input(self, x: Tensor, sigma: Tensor, call_stack: list[CallSite]) -> Tensor:
        if not self.starts_step(call_stack):
            return x
        corrected = self.tracker.end_step(x, self.tracker.get_next_sigma(sigma))
        return x if corrected is x else x.copy_(corrected)

    def starts_step(self, call_stack: list[CallSite]) -> bool:
        if self.tracker.step is None or not self.tracker.step.is_reported:
            return False
        return (
            self._reports_after_calls
            or self.site in call_stack
            or not self.is_call_from_loop(call_stack)
        )

    def handle_report(self, step: OpenStep, report: StepReport) -> None:
        tracker, is_repeat = self.tracker, report["i"] == self._reported_index
        if step.is_reported:
            if not is_repeat:
                tracker.reject_sampler(_MISSED_STEP_REASON)
            return
        step.is_reported, self._reported_index = True, report["i"]
        # Built-in loops keep to the schedule, and reading their σ would synchronise the device.
        if is_repeat or (tracker.step_count < 2 and not get_builtin_name(tracker.sampler)):
            tracker.sigma_tracker.update_schedule_match(tracker.step_count, report.get("sigma"))
        if is_repeat and not tracker.sigma_tracker.is_on_schedule:
            tracker.reject_sampler("it reports each stage of a step as a step")

    def finish_run(self, result: Tensor) -> Tensor:
        sigma_tracker = self.tracker.sigma_tracker
        # A step that is not reported, or not numbered, shows only in the count.
        if sigma_tracker.is_on_schedule and self.tracker.step_count < len(sigma_tracker.sigmas) - 2:
            reason = f"it takes fewer steps than sigmas has, or {_MISSED_STEP_REASON}"
            self.tracker.reject_sampler(reason)
        return super().finish_run(result)
