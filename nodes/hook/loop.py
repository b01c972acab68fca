"""Intercepts a sampler's model calls and reports (calls of its `callback`) for an adapter.

A loop's first report tells which adapter it needs. A chain of samplers gets one for each loop.
"""

import weakref
from typing import Any

from torch import Tensor

from .adapters.base import COPIES_ONLY_REASON, LoopAdapter, StepReport, have_equal_values
from .adapters.model_input import ModelInputAdapter
from .adapters.predictor_corrector import CHAINED_REASON, PredictorCorrectorAdapter
from .adapters.reported_state import ReportedStateAdapter
from .call_stack import find_loop_site, get_call_stack
from .hook_context import HookContext
from .proxy import ModelProxy
from .step_tracker import OpenStep, StepTracker


class LoopInterceptor:
    """For one call of a sampler function, on `model` and from the state `x`."""

    def __init__(self, tracker: StepTracker, context: HookContext, model: Any, x: Tensor) -> None:
        self._tracker, self._context, self._model, self._initial_x = tracker, context, model, x
        self._adapter: LoopAdapter | None = None
        self.last_prediction: Tensor | None = None

    def sample(self, x: Tensor, sigmas: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """Run the sampler function from `x`, which it may overwrite, with its own `kwargs`."""
        tracker, callback = self._tracker, kwargs.get("callback")

        def intercept_report(report: StepReport) -> Any:
            if tracker.step and not (self._context.was_overridden or report.get("final")):
                self._handle_report(tracker.step, report)
            self.last_prediction = report.get("denoised")
            return callback(report) if callback else None

        model = ModelProxy(self._call_model, self._model)
        kwargs = {**kwargs, "callback": intercept_report}
        result: Tensor = tracker.sampler.sampler_function(model, x, sigmas, **kwargs)
        if self._context.was_overridden or not (tracker.step and tracker.step.is_begun):
            return result
        if self._adapter is not None:
            return self._adapter.finish_run(result)
        if any(tracker.sigma_tracker.sigmas[1:]):
            tracker.reject_sampler("it does not report its steps")
        return tracker.end_step(result, tracker.sigma_tracker.sigmas[-1])

    def _call_model(self, model: Any, x: Tensor, sigma: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._context.was_overridden:
            return model(x, sigma, *args, **kwargs)
        tracker, adapter, call_stack = self._tracker, self._adapter, get_call_stack(_ROOT)
        if adapter is not None:
            x = adapter.prepare_input(x, sigma, call_stack)
        denoised = model(x, sigma, *args, **kwargs)
        if adapter is not None:
            adapter.finish_call()
        if tracker.step is None:
            tracker.step = OpenStep(weakref.ref(x), call_stack)
            # A tile is not the state, so a tiled step begins only with its report.
            if x.shape == self._initial_x.shape or isinstance(adapter, ModelInputAdapter):
                tracker.begin_step(tracker.step, x, denoised)
        tracker.step.call_count += 1
        return denoised

    def _handle_report(self, step: OpenStep, report: StepReport) -> None:
        if self._adapter is None or not self._adapter.is_call_from_loop(step.call_stack):
            self._adapter = self._select_adapter(step, report)
        if not step.is_begun:
            self._tracker.begin_step(step, report["x"], report["denoised"])
        if "t" in report:  # DPM-Solver chooses its own steps, in t.
            self._tracker.sigma_tracker.is_on_schedule = False
        self._adapter.handle_report(step, report)

    def _select_adapter(self, step: OpenStep, report: StepReport) -> LoopAdapter:
        tracker, site = self._tracker, find_loop_site(step.call_stack, get_call_stack(_ROOT))
        if isinstance(self._adapter, PredictorCorrectorAdapter):
            tracker.reject_sampler(CHAINED_REASON)
        if PredictorCorrectorAdapter.is_needed_for(site):
            model_patcher = self._model.inner_model.model_patcher
            model_sampling = model_patcher.get_model_object("model_sampling")
            return PredictorCorrectorAdapter(tracker, site, model_sampling)
        x, model_input = report["x"], step.model_input()
        # A loop with churn may report its state as it was before the noise injection.
        is_start = x is model_input or any(
            have_equal_values(x, start) for start in (model_input, self._initial_x)
        )
        # dpm_adaptive reports its starting state too, if it rejects its first attempt.
        if "n_accept" in report or "sigma_next" in report or not is_start:
            return ReportedStateAdapter(tracker, site)
        if model_input is None:  # The loop has released it, so it was not the state.
            tracker.reject_sampler(COPIES_ONLY_REASON)
        return ModelInputAdapter(tracker, site, reports_after_calls=step.call_count > 1)


_ROOT = LoopInterceptor.sample.__code__
