"""Fits a schedule to the user's own model, and validates it on a run with other noise."""

from dataclasses import replace
from typing import NamedTuple

import torch

from ...dcw_core import DEFAULT, Schedule, Table, Variance
from ...dcw_core.calibration.fit import fit_residual
from ...dcw_core.calibration.score import format_gain
from ...dcw_core.calibration.search import search_two_stage
from ...dcw_core.schedules.schedule import MAX_WEIGHT
from ..runtime.context import SamplingContext
from ..runtime.options import CorrectionOptions
from ..runtime.runner import MIN_REFERENCE_STEPS, REFERENCE_CALLS_PER_STEP, Runner
from .trials import VALIDATION_CALLS_PER_STEP, Trials

_REFERENCE_RUNS = REFERENCE_CALLS_PER_STEP + VALIDATION_CALLS_PER_STEP
# Each method's cost for one sample, in runs. Both solve two references. The fit takes two more
# runs, and its validation two. The search's validation takes three.
RUN_COUNTS = {"fit": _REFERENCE_RUNS + 4, "two-stage": 30}
_SEARCH_TRIALS = RUN_COUNTS["two-stage"] - _REFERENCE_RUNS - 3
METHODS = tuple(RUN_COUNTS)
FIT_COST_TEXT = (
    f"up to {RUN_COUNTS['fit']} runs, counted as {MIN_REFERENCE_STEPS} steps or more each"
)
# A smaller gain on the validation run, in dB, can be a loss on other images.
MIN_GAIN = 1.0


class Calibration(NamedTuple):
    """`summary` is a sentence or two, and `details` the figures behind it."""

    schedule: Schedule
    summary: str
    details: str


def calibrate(runner: Runner, method: str = "fit", batch_count: int = 1) -> Calibration:
    """Fit by `method`, one of METHODS, on `batch_count` batches, and validate on as many others.

    The default must be able to correct the run. A ValueError names what cannot be calibrated on.
    """
    context, trials = runner.context, Trials(runner, batch_count)
    trial_calls = (RUN_COUNTS[method] - _REFERENCE_RUNS) * context.step_count
    reference_calls = runner.get_reference_call_count(_REFERENCE_RUNS)
    runner.set_remaining_calls(batch_count * (trial_calls + reference_calls))
    training, held_out = range(batch_count), range(batch_count, 2 * batch_count)
    candidate = (_fit_table if method == "fit" else _search_variance)(trials, context, training)

    variants = {"the default": CorrectionOptions(model_kind="ordinary")}
    if method == "two-stage":  # The paper's formula replaces the default, and need not beat it.
        variants = {"no DCW": CorrectionOptions(strength=0.0), **variants}
    variants[method] = CorrectionOptions(candidate)
    scores = {name: trials.compute_score(options, held_out) for name, options in variants.items()}
    runner.set_remaining_calls(0)

    lines = ["SNR to the reference solution, on noise that the fit did not see:"]
    lines += [f"- {name}: {score.snr:.1f} dB" for name, score in scores.items()]
    lines.append(f"It took {runner.call_count} model calls.")
    if isinstance(candidate, Variance):
        lines.append(f"The search gave low {candidate.low:g} and high {candidate.high:g}.")
    baseline_name, baseline = next(iter(scores.items()))
    gain = scores[method].snr - baseline.snr
    if not (gain >= MIN_GAIN and scores[method].loss < baseline.loss):
        summary = f"Calibration found nothing better than {baseline_name}."
        return Calibration(DEFAULT, summary, "\n".join(lines))
    if isinstance(candidate, Table):
        candidate = replace(candidate, gain=round(gain, 2))
    return Calibration(candidate, format_summary(gain, baseline_name), "\n".join(lines))


def format_summary(gain: float, baseline_name: str = "the default") -> str:
    """For a validated `gain` in dB."""
    return (
        f"On a test image it was {format_gain(gain)} the reference solution than {baseline_name} "
        f"({gain:+.1f} dB)."
    )


def _fit_table(trials: Trials, context: SamplingContext, noise_indices: range) -> Table:
    fits = [
        fit_residual(trials.create_problem(noise_index), context.sigmas, context.conditions)
        for noise_index in noise_indices
    ]
    # A fit that diverged gives NaN, and then adds nothing to the default.
    weights = torch.stack(fits).nan_to_num(0.0).mean(0).clamp(-MAX_WEIGHT, MAX_WEIGHT)
    return Table.from_residual(
        weights,
        context.sigmas,
        context.conditions,
        sampler_name=context.sampler_name,
        sampler_options=context.sampler_options,
        model=" + ".join(context.files.models),
        loras=context.files.loras,
        cfg=context.conditions.guidance,
    )


def _search_variance(trials: Trials, context: SamplingContext, noise_indices: range) -> Variance:
    initial = Variance(family=context.conditions.family)

    def get_loss(low: float, high: float) -> float:
        options = CorrectionOptions(replace(initial, low=low, high=high))
        return trials.compute_score(options, noise_indices).loss

    low, high = search_two_stage(get_loss, initial.low, initial.high, _SEARCH_TRIALS)
    return replace(initial, low=low, high=high)
