"""Measures the model's prediction at each step of a run."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...dcw_core import Conditions, Corrector
from ..hook import Run, RunResult
from ..runtime.latent_layout import get_latent_layout
from ..runtime.options import ResolvedCorrection
from ..runtime.runner import Runner
from .bias import MeanSquares


class Trajectory(NamedTuple):
    """A run's `measurements` by decreasing σ, and its final state `x`."""

    measurements: dict[float, MeanSquares]
    x: Tensor
    is_corrected: bool
    mask: Tensor | None
    seed: int

    def interpolate(self, sigmas: list[float]) -> list[MeanSquares]:
        """An adaptive sampler takes other steps in each run."""
        known, *columns = np.array([(s, *row) for s, row in self.measurements.items()])[::-1].T
        rows = np.transpose([np.interp(sigmas, known, column) for column in columns])
        return [MeanSquares(*row) for row in rows.tolist()]


class _PredictionRecorder(Corrector):
    def __init__(self, run: Run, conditions: Conditions) -> None:
        super().__init__()
        self.run, self._conditions = run, conditions
        self.measurements: dict[float, MeanSquares] = {}

    def begin(self, denoised: Tensor, sigma: float, x: Tensor | None = None) -> None:
        if x is not None:
            measurement = measure_prediction(self.run, self._conditions, x, sigma, denoised)
            self.measurements[sigma] = measurement


def record_trajectory(runner: Runner, resolved: ResolvedCorrection) -> Trajectory:
    """Sample the configuration of `runner` with `resolved`."""
    recorders = []

    def sample_run(run: Run) -> RunResult:
        if run.mask is not None and not run.mask.any():
            raise ValueError("latent_image has an empty mask, so there is nothing to measure.")
        recorders.append(_PredictionRecorder(run, runner.context.conditions))
        return resolved.sample(run, recorders[0])

    _, result = runner.sample(sample_run)
    recorder = recorders.pop()  # The run refers to `sample_run`, so the list would close a cycle.
    run, measurements = recorder.run, recorder.measurements
    validate_finite(
        [*np.ravel(list(measurements.values())), get_mean_square(result.x, None)],
        "The run gives NaN or infinite values even without DCW. Check guider and latent_image."
        if resolved.skip_reason
        else "The run gives NaN or infinite values with DCW. Lower strength, or change schedule.",
    )
    if len(measurements) < 2:
        raise ValueError("sigmas must give this sampler two steps or more.")
    decreasing = dict(sorted(measurements.items(), reverse=True))
    is_corrected = result.max_relative_change > 0
    return Trajectory(decreasing, result.x, is_corrected, run.mask, run.extra_args["seed"])


def measure_prediction(
    run: Run, conditions: Conditions, x: Tensor, sigma: float, denoised: Tensor
) -> MeanSquares:
    """`denoised` is the model's clean prediction for the state `x` at `sigma`."""
    noise = (x - conditions.get_signal_scale(sigma) * denoised) / conditions.get_noise_std(sigma)
    high, low = get_latent_layout(run.guider.model_patcher, run.shapes).split_bands(noise, levels=1)
    return MeanSquares(*(get_mean_square(part, run.mask) for part in (noise, low, high, denoised)))


def get_mean_square(values: Tensor, mask: Tensor | None) -> float:
    """Over the generated area alone, since the area that `mask` preserves has no bias."""
    squares = values.float().square()
    return float(squares.mean() if mask is None else (squares * mask).mean() / mask.mean())


def validate_finite(values: Any, message: str) -> None:
    if not np.isfinite(values).all():
        raise ValueError(message)
