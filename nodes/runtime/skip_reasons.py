"""Why a run is not corrected. Each reason ends a sentence in a node's status."""

from ...dcw_core import RehearsalError
from ...dcw_core.distillation import RunEvidence, estimate_step_count, get_distillation_skip_reason
from ...dcw_core.dry_run import MAX_STEPS
from ..prompt_queue import get_running_node
from .context import SamplingContext
from .workflow import find_upstream_step_count

NOT_DENOISER_REASON = "this model maps one image to another, and does not denoise."
NOT_DECREASING_REASON = "sigmas must decrease at every step, over two steps or more."


def get_default_skip_reason(context: SamplingContext, model_kind: str) -> str | None:
    """Return why the default must skip the run whatever its sampler is, or None."""
    if reason := get_distilled_model_reason(context, model_kind):
        return reason
    if context.has_step_cache:
        return "a cache node skips model calls, which misleads DCW. Bypass the cache node."
    return None


def get_reference_skip_reason(context: SamplingContext, model_kind: str) -> str | None:
    """Return why the run has no reference solution, or None if it has one."""
    if not context.is_denoiser:
        return NOT_DENOISER_REASON
    if not context.conditions.is_decreasing(context.sigmas):
        return NOT_DECREASING_REASON
    if reason := get_default_skip_reason(context, model_kind):
        return reason
    try:
        context.profile_sampler()
    except RehearsalError as error:
        return format_dry_run_error(context, error)
    return None


def format_dry_run_error(context: SamplingContext, error: RehearsalError) -> str:
    is_decreasing = context.conditions.is_decreasing(context.sigmas)
    has_valid_sigmas = is_decreasing and context.step_count <= MAX_STEPS
    return f"{error}." + " Choose another sampler, such as euler." * has_valid_sigmas


def get_distilled_model_reason(context: SamplingContext, model_kind: str) -> str | None:
    """Return the reason to skip the run and how to override it, or None for an ordinary model."""
    evidence = RunEvidence(
        step_count=_count_run_steps(context),
        guidance=context.conditions.guidance,
        has_embedded_guidance=_has_embedded_guidance(context),
        model_names=context.files.models,
        lora_names=context.files.loras,
        class_names=[type(context.model.model.model_config).__name__, *context.sampling_classes],
    )
    return get_distillation_skip_reason(evidence, model_kind)


def _count_run_steps(context: SamplingContext) -> int:
    """Count the steps of all stages of a split run."""
    sigmas, conditions = context.sigmas, context.conditions
    if not (context.step_count and (conditions.resumes or sigmas[-1] > 0)):
        return context.step_count
    return find_upstream_step_count(*get_running_node()) or estimate_step_count(sigmas, conditions)


def _has_embedded_guidance(context: SamplingContext) -> bool:
    if not context.model.model.model_config.unet_config.get("guidance_embed"):
        return False
    # Without a `guidance` key the model uses its default scale, which is above 1. None disables it.
    conds = context.guider.original_conds.get("positive") or []
    return all((cond["guidance"] or 0) > 1 for cond in conds if "guidance" in cond)
