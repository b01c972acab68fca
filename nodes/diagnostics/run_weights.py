"""The weights of a run: computed where a schedule fixes them, and otherwise from the run log."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch

from ...dcw_core import DEFAULT
from ...dcw_core.correction import AppliedWeights
from ...dcw_core.layout import LatentLayout, Stream
from ..runtime.context import SamplingContext
from ..runtime.options import CorrectionOptions, ResolvedCorrection
from ..runtime.run_log import find_latest_run


def find_run_weights(
    options: CorrectionOptions, context: SamplingContext
) -> tuple[str, Sequence[float], AppliedWeights]:
    """Return a note that says where the weights are from, the run's sigmas, and the weights."""
    resolved = options.resolve(context)
    if not options.strength or (resolved.schedule != DEFAULT and resolved.skip_reason):
        return resolved.format_no_change_status(), context.sigmas, {}
    if resolved.schedule.is_closed_loop:
        note, sigmas, logged_weights = _find_logged_weights(options, context)
        if resolved.schedule != options.schedule:
            note = f"The schedule is for another sampler or other steps. {note}"
        return note, sigmas, logged_weights
    weights = _get_fixed_weights(resolved, context.sigmas)
    note = f"{'Weights' if weights else 'These steps get no weights'} from {resolved.description}"
    later_stage = replace(context, conditions=replace(context.conditions, resumes=True))
    if context.sampler_name in ("dpm_fast", "dpm_adaptive"):
        note += " The sampler chooses its own steps, so this is only a guide."
    elif weights != _get_fixed_weights(options.resolve(later_stage), context.sigmas):
        note += " A later stage of a split run gets other weights."
    return note, context.sigmas, weights


def _find_logged_weights(
    options: CorrectionOptions, context: SamplingContext
) -> tuple[str, Sequence[float], AppliedWeights]:
    if (run := find_latest_run(context)) is None:
        note = (
            "These weights come from the run itself, and DCW has not yet sampled with this model, "
            "sampler and sigmas. Connect the sampler's output to latent."
        )
        return note, context.sigmas, {}
    note = f"The latest run of this model, sampler and sigmas: {run.summary}"
    if options.strength != 1 or options.model_kind != "auto":
        note += " The strength and model_kind of this node cannot change a finished run."
    return note, run.sigmas, run.weights


def _get_fixed_weights(resolved: ResolvedCorrection, sigmas: Sequence[float]) -> AppliedWeights:
    """From a corrector, which omits steps whose σ increases, and terms without history."""
    if resolved.factory is None:
        return {}
    corrector, x = resolved.factory(LatentLayout([Stream(dims=())])), torch.zeros(1, 2)
    for sigma, sigma_next in pairwise(sigmas):
        corrector.begin(x, sigma, x)
        corrector.end(x, sigma_next)
    return corrector.applied_weights
