"""Samples one seed in several ways, for DCW Compare."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..runtime.acceleration import AccelerationHandler, select_guidance_scales
from ..runtime.options import BASELINE, CorrectionOptions
from ..runtime.runner import Runner

# Each cell's latent by its label, and a note for the whole sheet.
Comparison = tuple[dict[str, Any], str]


def compare_strengths(
    runner: Runner, options: CorrectionOptions, strengths: Sequence[float]
) -> Comparison:
    """Sample with `options` at each of `strengths`."""
    resolved, cells = options.resolve(runner.context), {}
    note = "No cell was corrected. Check strengths, schedule and any mask on latent_image."
    if resolved.skip_reason:
        note, strengths = f"Skipped at every strength: {resolved.skip_reason}", [0.0]
    runner.set_remaining_calls(runner.context.step_count * len(strengths))
    for strength in strengths:
        scaled = replace(options, strength=strength).resolve(runner.context)
        samples, result = runner.sample(scaled.sample)
        if result.max_relative_change:
            cells[f"strength {strength:g}"] = samples
            note = f"Corrected with {resolved.description}"
        else:
            cells[f"{strength:g} (no DCW)"] = samples
    return cells, note


def compare_acceleration(runner: Runner, acceleration: AccelerationHandler) -> Comparison:
    """Sample at full steps, accelerated, and on the accelerated run's steps with no correction."""
    context, cells = runner.context, {}
    indices, options = acceleration.plan_run(context)
    resolved = options.resolve(context.select_sigmas(indices))
    variants = [("full", BASELINE, list(range(len(context.sigmas))))]
    if not resolved.skip_reason:
        variants += [("DCW", resolved, indices), ("no DCW", BASELINE, indices)]
    runner.set_remaining_calls(1 + sum(len(run_indices) - 1 for *_, run_indices in variants))
    # The first run loads the model, which must not count towards any cell's time.
    for name, correction, run_indices in [("warm-up", BASELINE, [0, 1]), *variants]:
        start = time.perf_counter()
        with select_guidance_scales(context.guider, run_indices):
            samples, _ = runner.sample(
                correction.sample, sigmas=context.select_sigmas(run_indices).sigmas
            )
        if name != "warm-up":
            cells[f"{name}: {len(run_indices) - 1} steps, {time.perf_counter() - start:.1f} s"] = (
                samples
            )
    if resolved.skip_reason:
        return cells, f"DCW Accelerate skips this run: {resolved.skip_reason}"
    note = f"DCW Accelerate takes {len(indices) - 1} of {context.step_count} steps. {options.note}"
    return cells, note.strip()
