"""The hook's handler for a DCW node: it corrects each run, and reports what it did."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..hook import Run, RunResult, get_handler, patch_model, wrap_sampler
from ..status import Status
from .context import SamplingContext
from .options import CorrectionOptions, ResolvedCorrection
from .run_log import LoggedRun, get_run_key, logged_runs

OVERRIDDEN_MESSAGE = "Not used: a DCW node nearer the sampler overrides it."
# A correction that changes the latent by less than this fraction in every step is invisible.
_MIN_VISIBLE_CHANGE = 0.001


@dataclass(frozen=True)
class CorrectionHandler(CorrectionOptions):
    """`requested_sigmas` are the user's, if DCW Accelerate selected the run's from them."""

    status: Status = field(default_factory=Status)
    requested_sigmas: Sequence[float] = ()

    def patch_model(self, model: Any, *, is_required: bool = True) -> Any:
        """Return a clone of `model` whose runs this handles. See `hook.patch_model`."""
        self._report_if_off()
        if isinstance(earlier := get_handler(model, None), CorrectionHandler):
            earlier.status.show(OVERRIDDEN_MESSAGE)
        return patch_model(model, self if self.strength else None, is_required=is_required)

    def wrap_sampler(self, sampler: Any) -> Any:
        """Return a copy of `sampler` whose runs this handles."""
        self._report_if_off()
        return wrap_sampler(sampler, self if self.strength else None)

    def __call__(self, run: Run) -> Tensor:
        if run.is_overridable and get_handler(run.guider.model_patcher, run.sampler) is not self:
            self.status.report(OVERRIDDEN_MESSAGE)
            return run.sample(None).x
        context = SamplingContext.from_run(run.guider, run.sampler, run.sigmas, _get_noise(run))
        self.validate_run(context, run.shapes)
        resolved = self.resolve(context)
        result = resolved.sample(run)
        summary, change = self._summarize_run(context, resolved, result)
        self.status.report(summary, change)
        if not result.was_overridden:
            key = get_run_key(context, self.requested_sigmas or context.sigmas)
            logged_runs.append(LoggedRun(key, context.sigmas, result.applied_weights, summary))
        return result.x

    def _report_if_off(self) -> None:
        if not self.strength:
            self.status.show("Off: strength is 0.")

    def _summarize_run(
        self, context: SamplingContext, resolved: ResolvedCorrection, result: RunResult
    ) -> tuple[str, float | None]:
        """Return the status, and the relative change to show after it."""
        change = result.max_relative_change
        if result.was_overridden:
            return OVERRIDDEN_MESSAGE, None
        if math.isnan(change):
            return "The run gave NaN. Bypass this node to see whether it does without DCW.", None
        if self.requested_sigmas and not resolved.skip_reason:
            steps = f"{result.step_count} of {len(self.requested_sigmas) - 1} steps"
            outcome = "corrected" if change else "not corrected"
            return f"{steps}, {outcome}. {self.note}".strip(), None
        if not change:
            return resolved.format_no_change_status(), None
        steps = f"{result.corrected_step_count} of {result.step_count} steps"
        is_negligible = change < _MIN_VISIBLE_CHANGE * abs(self.strength)
        advice = " This run hardly needs a correction." * is_negligible
        summary = f"Corrected {steps} of {context.sampler_name} with {resolved.description}"
        return summary + advice, change


def _get_noise(run: Run) -> Tensor | None:
    """Return the noise in the run's first state. ddim replaces `run.model.noise` for inpainting."""
    if (latent := getattr(run.model, "latent_image", None)) is None or not len(run.sigmas):
        return None
    sampling = run.guider.model_patcher.get_model_object("model_sampling")
    noiseless: Tensor = sampling.noise_scaling(run.sigmas[0], torch.zeros_like(latent), latent)
    return run.x - noiseless if run.x.shape == noiseless.shape else None
