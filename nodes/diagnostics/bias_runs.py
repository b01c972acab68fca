"""The runs behind DCW Bias Probe.

Caches and hook keyframes keep state from call to call, so σ decreases within each run.
"""

import math
from collections import deque
from functools import partial
from typing import Any

import comfy.sample
import numpy as np
from torch import Tensor

from ...dcw_core.calibration.reference import get_substep_sigmas, solve_reference
from ..hook import Run
from ..runtime.denoiser import create_denoiser
from ..runtime.latent_layout import adapt_latent_to_model, get_latent_shapes, get_streams
from ..runtime.options import BASELINE, CorrectionOptions
from ..runtime.runner import Runner, create_launch
from ..runtime.skip_reasons import NOT_DECREASING_REASON, get_reference_skip_reason
from .bias import NOISE_FACTORS, BiasReport, MeanSquares, format_advice
from .trajectory import get_mean_square, measure_prediction, record_trajectory, validate_finite

_FINISHING_CALL_COUNT = 15


def measure_bias(
    runner: Runner,
    options: CorrectionOptions,
    latent: dict[str, Any],
    clean_latent: dict[str, Any] | None,
) -> BiasReport:
    """Compare the predictions in the runs without and with `options` with those on noised samples.

    `latent` is the LATENT that `runner` starts from. The samples are those of `clean_latent`, or
    by default the reference solution.
    """
    context, call_count = runner.context, runner.get_reference_call_count()
    if not context.conditions.is_decreasing(context.sigmas):
        raise ValueError(NOT_DECREASING_REASON)
    shapes = get_latent_shapes(context.model, latent)
    options.validate_run(context, shapes)
    clean = None
    if clean_latent is not None:
        clean = _validate_clean_latent(context.model, clean_latent, shapes)
    resolved = options.resolve(context)
    skip_reason = get_reference_skip_reason(context, options.model_kind)
    probe_call_count = 3 * context.step_count + len(NOISE_FACTORS)
    runner.set_remaining_calls(probe_call_count + (0 if skip_reason else call_count))

    baseline = record_trajectory(runner, BASELINE)
    corrected = baseline if resolved.skip_reason else record_trajectory(runner, resolved)
    last_state = deque([baseline.x], maxlen=1)
    if not skip_reason and (corrected.is_corrected or clean is None):
        runner.sample_reference(call_count, on_step=lambda _, x: last_state.append(x))
    (solution,) = last_state
    message = "guider gives NaN or infinite values in the reference run."
    validate_finite(get_mean_square(solution, None), message)
    if not corrected.is_corrected:
        summary = resolved.format_no_change_status()
    elif skip_reason:
        summary = f"Judge it with DCW Compare. There is no reference solution: {skip_reason}"
    else:
        power = get_mean_square(solution, corrected.mask) or 1
        errors = [get_mean_square(t.x - solution, corrected.mask) for t in (baseline, corrected)]
        advice = format_advice(*(math.sqrt(error / power) for error in errors))
        summary = f"{advice} Measured with {resolved.description}"

    clean = _finish_sampling(runner, solution) if clean is None else clean
    sigmas = list(baseline.measurements)
    # The noise response is measured where noise and signal are most alike.
    fixed_step = int(np.argmin([abs(context.conditions.get_flow_time(s) - 0.5) for s in sigmas]))
    chunks = [clean[i : i + shapes[0][0]] for i in range(0, clean.shape[0], shapes[0][0])]
    runner.set_remaining_calls(len(chunks) * (len(sigmas) + len(NOISE_FACTORS)))
    chunk_results = [
        _measure_forward_process(runner, {**latent, "samples": chunk}, sigmas, fixed_step, seed)
        for seed, chunk in enumerate(chunks, baseline.seed + 2**31)
    ]
    runner.set_remaining_calls(0)
    means = np.average(chunk_results, 0, [chunk.shape[0] for chunk in chunks])
    source = "guider gives" if clean_latent is None else "reference leads to"
    validate_finite(means, f"{source} NaN or infinite values.")
    forward = [MeanSquares(*row) for row in means.tolist()]
    value_count = min(sum(map(math.prod, shapes)), sum(x.numel() for x in get_streams(clean)))
    return BiasReport(
        summary,
        forward=forward[: len(sigmas)],
        baseline=list(baseline.measurements.values()),
        corrected=corrected.interpolate(sigmas) if corrected.is_corrected else [],
        noise_response=[measurement.noise for measurement in forward[len(sigmas) :]],
        fixed_step=fixed_step,
        value_count=value_count * (1 if baseline.mask is None else float(baseline.mask.mean())),
    )


def _validate_clean_latent(model: Any, latent: dict[str, Any], shapes: list[Any]) -> Any:
    clean = adapt_latent_to_model(model, latent)["samples"]
    try:
        formats = [(x.ndim, x.shape[1]) for x in get_streams(_to_model_space(model, clean))]
    except RuntimeError:  # A latent format with statistics for another number of channels.
        formats = []
    if formats != [(len(shape), shape[1]) for shape in shapes] or clean.shape[0] == 0:
        raise ValueError(
            f"reference has shape {list(clean.shape)}, which does not suit this model. "
            "Encode it with this model's VAE."
        )
    return clean


def _to_model_space(model: Any, clean: Any) -> Any:
    """HunyuanImage 2.1's refiner samples twice the channels that its latents have."""
    return clean if clean.is_nested else model.get_model_object("latent_format").process_in(clean)


def _finish_sampling(runner: Runner, x: Tensor) -> Any:
    """Return the clean latent for the run's last state `x`, which a first stage leaves noisy."""
    sigmas, conditions = runner.context.sigmas, runner.context.conditions
    if sigmas[-1] == 0:
        return runner.execute(lambda _: x)
    substeps = get_substep_sigmas([sigmas[-1], 0.0], conditions, _FINISHING_CALL_COUNT)

    def solve_run(run: Run) -> Tensor:
        return next(solve_reference(create_denoiser(run, sigmas), x, substeps, conditions, {}))

    return runner.execute(solve_run, sigmas=substeps[0])


def _measure_forward_process(
    runner: Runner, clean: dict[str, Any], sigmas: list[float], fixed_step: int, seed: int
) -> list[MeanSquares]:
    """Measure clean samples noised to each σ, then each of NOISE_FACTORS at `fixed_step`."""
    context, conditions, measurements = runner.context, runner.context.conditions, []
    # New noise, since a reference solution depends on the noise that it was sampled from.
    template = _to_model_space(context.model, clean["samples"])
    generate_noise = partial(comfy.sample.prepare_noise, template, seed % 2**64)
    launch = create_launch(context.guider, clean, 0, lambda _: generate_noise())

    def measure_run(run_sigmas: list[float], noise_factor: float, run: Run) -> Tensor:
        denoise = create_denoiser(run, context.sigmas)
        for sigma in run_sigmas:
            signal = conditions.get_signal_scale(sigma)
            noise_std = noise_factor * conditions.get_noise_std(sigma)
            x = signal * run.model.latent_image + noise_std * run.model.noise
            # The paper's samples all have one variance: only their SNR differs.
            x *= conditions.get_state_std(sigma) / math.hypot(signal, noise_std)
            measurements.append(measure_prediction(run, conditions, x, sigma, denoise(x, sigma)))
        return run.x

    for index, factor in enumerate((1.0, *NOISE_FACTORS)):
        # Hook keyframes are not applied to a run that starts at exactly the previous call's σ.
        run_sigmas = [sigmas[fixed_step] * (1 - 1e-6 * index)] if index else sigmas
        runner.execute(partial(measure_run, run_sigmas, factor), 0, [*run_sigmas, 0.0], launch)
    return measurements
