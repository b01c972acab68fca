"""Loops that report the state that a step ended in, as RES4LYF's do. It is edited in the report."""

import math

from torch import Tensor

from ..call_stack import CallSite
from ..step_tracker import OpenStep
from .base import COPIES_ONLY_REASON, LoopAdapter, StepReport, have_equal_values


class ReportedStateAdapter(LoopAdapter):
    # The state before the run's first edit. If the model gets it next, a copy was edited.
    _unedited: Tensor | None = None

    def prepare_input(self, x: Tensor, sigma: Tensor, call_stack: list[CallSite]) -> Tensor:
        if have_equal_values(x, self._unedited):
            self.tracker.reject_sampler(COPIES_ONLY_REASON)
        self._unedited = None
        return x

    def handle_report(self, step: OpenStep, report: StepReport) -> None:
        if step.is_reported:
            return
        tracker, is_adaptive = self.tracker, "n_accept" in report
        reported_sigma = report["sigma"] if is_adaptive else report.get("sigma_next")
        if tracker.step_count == 0:
            tracker.sigma_tracker.update_schedule_match(1, reported_sigma)
        sigma_next = tracker.get_next_sigma(reported_sigma)
        if is_adaptive and math.isclose(sigma_next, tracker.sigma, rel_tol=1e-5):
            return  # dpm_adaptive rejected this attempt, so the step stays open.
        step.is_reported = True
        # The last step ends in the result. RES4LYF reports it at the model's sigma_min, not at 0.
        *_, last_start, last_end = tracker.sigma_tracker.sigmas
        if last_end != 0 or sigma_next >= 0.999 * last_start:
            self._edit_state(report["x"], sigma_next)

    def _edit_state(self, state: Tensor, sigma_next: float) -> None:
        is_first_edit = self.tracker.corrected_step_count == 0
        corrected = self.tracker.end_step(state, sigma_next)
        if corrected is not state:
            if is_first_edit and not have_equal_values(corrected.float(), state):
                self._unedited = state.clone()
            state.copy_(corrected)
