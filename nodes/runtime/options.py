"""A node's options, and their resolution to the correction of one run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...dcw_core import DEFAULT, Corrector, RehearsalError, Schedule, Table
from ...dcw_core.chained_corrector import ChainedCorrector
from ...dcw_core.distillation import MODEL_KINDS
from ...dcw_core.layout import LatentLayout
from ...dcw_core.schedules.schedule import CorrectorFactory
from ...dcw_core.schedules.strategies import Strategy
from ...dcw_core.validation import Finite, validate_choice, validate_value
from ..hook import Run, RunResult
from ..hook.samplers import get_innermost_sampler, have_same_update_rule
from .context import SamplingContext
from .latent_layout import get_latent_layout
from .skip_reasons import NOT_DENOISER_REASON, format_dry_run_error, get_default_skip_reason


@dataclass(frozen=True)
class ResolvedCorrection:
    """Either a `skip_reason`, or a `factory` and its `description`. Each text ends a sentence."""

    schedule: Schedule = DEFAULT
    skip_reason: str = ""
    factory: CorrectorFactory | None = None
    description: str = ""

    def sample(self, run: Run, extra_corrector: Corrector | None = None) -> RunResult:
        """Sample `run` with this correction, followed at each step by `extra_corrector`."""
        if self.factory is None:
            return run.sample(extra_corrector)
        corrector = self.factory(_get_layout(self.schedule, run.guider.model_patcher, run.shapes))
        result = run.sample(
            corrector if extra_corrector is None else ChainedCorrector(corrector, extra_corrector)
        )
        # Without DCW, `denoised_output` equals `output` in a run that ends at σ = 0.
        ends_at_zero = any(sigma_next == 0 for _, sigma_next in result.applied_weights)
        if self.schedule.is_closed_loop and ends_at_zero and result.last_prediction is not None:
            result.last_prediction.copy_(result.x)
        return result

    def format_no_change_status(self) -> str:
        """Return the status of a run whose result this correction did not change."""
        if self.skip_reason:
            return f"Skipped: {self.skip_reason}"
        return f"Changed nothing: these steps get no correction from {self.description}"


BASELINE = ResolvedCorrection(skip_reason="strength is 0.")


@dataclass(frozen=True)
class CorrectionOptions:
    """The inputs of DCW Apply, and how its status describes them.

    Attributes:
        schedule_label: Replaces the schedule's own description.
        note: A sentence that ends the status.
        checks_skip_reasons: Whether the default skips distilled models and runs with a step cache.
    """

    schedule: Schedule = DEFAULT
    strength: float = 1.0
    model_kind: str = "auto"
    schedule_label: str = ""
    note: str = ""
    checks_skip_reasons: bool = True

    def __post_init__(self) -> None:
        validate_value("strength", self.strength, Finite)
        validate_choice("model_kind", self.model_kind, MODEL_KINDS)

    def validate_run(self, context: SamplingContext, shapes: Sequence[Sequence[int]]) -> None:
        """Raise ValueError if the schedule does not suit the model, or a latent of `shapes`."""
        layout = _get_layout(self.schedule, context.model, shapes)
        self.schedule.validate_model(context.conditions, layout.max_levels)

    def resolve(self, context: SamplingContext) -> ResolvedCorrection:
        """Decide whether the run of `context` is corrected, and by which schedule."""
        schedule, label, note = self.schedule, self.schedule_label, self.note and f" {self.note}"
        schedule.validate_model(context.conditions)
        if isinstance(schedule, Table) and not _is_table_for(schedule, context):
            note = f" The {schedule.describe()} is for another sampler or other steps."
            schedule, label = DEFAULT, ""
        if not self.strength:
            return replace(BASELINE, schedule=schedule)
        if not context.is_denoiser:
            return ResolvedCorrection(schedule, NOT_DENOISER_REASON)
        checks_skip_reasons = self.checks_skip_reasons and schedule == DEFAULT
        if checks_skip_reasons and (reason := get_default_skip_reason(context, self.model_kind)):
            return ResolvedCorrection(schedule, reason + note)
        # The `adaptive` form would offset what a wrapper such as Detail Daemon does on purpose.
        if isinstance(schedule, Strategy):
            context = replace(context, sampler=get_innermost_sampler(context.sampler))
        try:
            factory = schedule.create_corrector_factory(
                context.sigmas, context.conditions, context.dry_run_sampler, self.strength
            )
        except RehearsalError as error:
            return ResolvedCorrection(schedule, format_dry_run_error(context, error) + note)
        prefix = "" if self.strength == 1 else f"strength {self.strength:g} of "
        description = prefix + (label or f"the {schedule.describe()}.") + note
        return ResolvedCorrection(schedule, factory=factory, description=description)


def _get_layout(schedule: Schedule, model: object, shapes: Sequence[Sequence[int]]) -> LatentLayout:
    return get_latent_layout(model, shapes, use_stored_axes=schedule.uses_stored_layout)


def _is_table_for(table: Table, context: SamplingContext) -> bool:
    return (
        have_same_update_rule(table.sampler_name, context.sampler_name)
        and table.sampler_options in (None, context.sampler_options)
        and table.find_rows(context.sigmas, context.conditions) is not None
    )
