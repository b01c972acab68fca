"""The runs of one calibration, each measured against the reference solution from its noise."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...dcw_core import Corrector
from ...dcw_core.calibration.fit import FitProblem
from ...dcw_core.calibration.reference import add_noise
from ...dcw_core.calibration.score import Score
from ..hook import Run
from ..runtime.options import CorrectionOptions, ResolvedCorrection
from ..runtime.runner import REFERENCE_CALLS_PER_STEP, Runner
from .subsample import LatentSubsample

# A fit also learns its reference solution's error, so it is validated against a more exact one.
VALIDATION_CALLS_PER_STEP = 5


class Trials:
    """Noise indices below `batch_count` are for the fit. Index 0 must be the first to be used."""

    def __init__(self, runner: Runner, batch_count: int) -> None:
        self._runner, self._context = runner, runner.context
        self._batch_count = batch_count
        self._fraction = 0.5 / max(self._context.step_count, batch_count, 10)
        self._subsample: LatentSubsample
        # Of the run from noise 0: the initial state's subsample, and the reference's final state.
        self._first_start: Tensor | None = None
        self._first_end: Tensor
        self._final_targets: dict[int, Tensor] = {}

    def create_problem(self, noise_index: int) -> FitProblem:
        """Solve the reference from this noise, and return the problem of fitting to it."""
        targets = self._solve_reference(noise_index)
        default = CorrectionOptions(model_kind="ordinary").resolve(self._context)
        sample = partial(self._sample_trial, default, noise_index)
        add_bands = partial(self._subsample.layout.add_bands, overwrite=True)
        return FitProblem(sample, targets, self._subsample.subsample_bands, add_bands)

    def compute_score(self, options: CorrectionOptions, noise_indices: Iterable[int]) -> Score:
        """Sample each noise with `options`, and compare the results with their references."""
        resolved, results, targets = options.resolve(self._context), [], []
        for noise_index in noise_indices:
            if noise_index not in self._final_targets:
                self._solve_reference(noise_index)
            targets.append(self._final_targets[noise_index])
            results.append(self._sample_trial(resolved, noise_index))
        return Score.from_bands(torch.cat(results, 1), torch.cat(targets, 1))

    def _solve_reference(self, noise_index: int) -> dict[float, Tensor]:
        """Return the reference solution's subsample at the end of each step."""
        targets: dict[float, Tensor] = {}

        def record_target(sigma: float, x: Tensor) -> None:
            targets[sigma] = self._subsample.subsample_bands(x)
            if not targets[sigma].isfinite().all():
                raise ValueError("the reference solution has NaN or infinite values")
            if noise_index == 0 and sigma == self._context.sigmas[-1]:
                self._first_end = x.cpu()

        is_training_noise = noise_index < self._batch_count
        calls_per_step = (
            REFERENCE_CALLS_PER_STEP if is_training_noise else VALIDATION_CALLS_PER_STEP
        )
        call_count = self._runner.get_reference_call_count(calls_per_step)
        prepare = partial(self._prepare_run, noise_index)
        self._runner.sample_reference(call_count, noise_index, record_target, prepare)
        self._final_targets[noise_index] = targets[self._context.sigmas[-1]]
        return targets

    def _sample_trial(
        self,
        resolved: ResolvedCorrection,
        noise_index: int,
        extra_corrector: Corrector | None = None,
    ) -> Tensor:
        result = self._runner.sample(
            lambda run: resolved.sample(self._prepare_run(noise_index, run), extra_corrector),
            noise_index,
        )[1].x
        return self._subsample.subsample_bands(result)

    def _prepare_run(self, noise_index: int, run: Run) -> Run:
        if self._first_start is None:
            self._subsample = LatentSubsample(run, self._fraction)
            self._first_start = self._subsample.subsample_bands(run.x)
        subsample_bands = self._subsample.subsample_bands
        if noise_index == 0 or not torch.equal(subsample_bands(run.x), self._first_start):
            return run
        # A later stage starts from the same state at any seed, so its result is noised anew.
        (start, *_, end), conditions = self._context.sigmas, self._context.conditions
        # Not the run's seed, from which an ancestral sampler draws the same noise.
        generator = torch.Generator().manual_seed(2**32 - noise_index)
        noise = torch.randn(run.x.shape, generator=generator)
        return replace(run, x=add_noise(self._first_end, end, start, noise, conditions).to(run.x))
