"""Calibration's fit: fixed weights that remove what is left of the default's error.

It takes two runs from the noise of a reference solution:

1. The default alone, which gives the residual.
2. The default and, after each step, the weights that bring that state closest to the reference's.

The default's states deviate from the reference's where that lowers the final error. So a last
regression on the final residual finds how much of the stepwise weights each band keeps, and the
last step's own weights.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..conditions import Conditions
from ..correction import AddBands, Corrector, FixedWeightCorrector, Weights

# Unregularised weights overfit the one noise sample. A step's λ, μ₁ or μ₂ of this
# size is penalised by this fraction of the squared residual.
_WEIGHT_SCALES = torch.tensor([0.02, 1.0, 0.5], dtype=torch.float64)
_STEPWISE_RIDGE = 0.03
# In the last regression, the penalty is this fraction of each regressor's sum of squares.
_FINAL_RIDGE = 0.01
_TERM_COUNT = len(_WEIGHT_SCALES)


class FitProblem(NamedTuple):
    """One noise sample of the run to fit.

    Attributes:
        sample: Runs the default followed by a corrector, and returns the result's subsample.
        targets: The subsample of the reference solution's state, by the σ of each step's end.
        subsample_bands: Some values of each band of a state, as [band, image, value] on the CPU.
        add_bands: Adds weighted bands to a state, in the bands of `subsample_bands`.
    """

    sample: Callable[[Corrector], Tensor]
    targets: Mapping[float, Tensor]
    subsample_bands: Callable[[Tensor], Tensor]
    add_bands: AddBands


def fit_residual(problem: FitProblem, sigmas: Sequence[float], conditions: Conditions) -> Tensor:
    """Return the weights to add after the default's correction, as [step, term, band]."""
    recorder = _TermRecorder(problem, sigmas, conditions)
    default_result = problem.sample(recorder)
    stepwise = _StepwiseFitter(problem, sigmas, conditions)
    stepwise_change = problem.sample(stepwise) - default_result

    regressors = torch.cat([stepwise_change[None], recorder.terms])
    gram, products, _ = _get_moments(regressors, problem.targets[sigmas[-1]] - default_result)
    solution = _solve_ridge(gram, products, _FINAL_RIDGE * gram.diagonal(dim1=1, dim2=2))
    weights = torch.stack(stepwise.weights) * solution[0]
    weights[-1] += solution[1:]
    return weights


class _TermRecorder(FixedWeightCorrector):
    """Changes nothing. `terms` are the latest step's, as [term, band, image, value]."""

    def __init__(
        self, problem: FitProblem, sigmas: Sequence[float], conditions: Conditions
    ) -> None:
        super().__init__(lambda *_: None, problem.add_bands, sigmas=sigmas)
        self._problem, self._conditions = problem, conditions
        self.terms: Tensor

    def get_weights(self, x: Tensor, sigma_next: float) -> Weights | None:
        scale = self._conditions.get_denoised_scale(self.sigma, sigma_next)
        terms = list(map(self._problem.subsample_bands, self.get_terms(x, scale)))
        missing = [torch.zeros_like(terms[0])] * (_TERM_COUNT - len(terms))
        self.terms = torch.stack([*terms, *missing])
        return None


class _StepwiseFitter(_TermRecorder):
    """Fits and applies each step's weights. `weights` lists them, each as [term, band]."""

    def __init__(
        self, problem: FitProblem, sigmas: Sequence[float], conditions: Conditions
    ) -> None:
        super().__init__(problem, sigmas, conditions)
        self.weights: list[Tensor] = []

    def get_weights(self, x: Tensor, sigma_next: float) -> Weights:
        super().get_weights(x, sigma_next)
        residual = self._problem.targets[sigma_next] - self._problem.subsample_bands(x)
        gram, products, error = _get_moments(self.terms, residual)
        penalties = _STEPWISE_RIDGE * error[:, None] / _WEIGHT_SCALES**2
        self.weights.append(_solve_ridge(gram, products, penalties))
        scale = self._conditions.get_denoised_scale(self.sigma, sigma_next)
        return Weights(self.weights[-1].tolist(), scale)


def _get_moments(regressors: Tensor, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each band's XᵀX, Xᵀy and yᵀy, from [regressor, band, image, value] and a residual.

    Each image's residual is scaled to norm 1, or the few that diverge would decide the fit.
    """
    rows = torch.cat([regressors, residual[None]]).double()
    rows = rows / rows[-1].square().sum((0, 2)).sqrt().clamp(min=1e-12)[:, None]
    moments = torch.einsum("pbiv,qbiv->bpq", rows, rows)
    return moments[:, :-1, :-1], moments[:, :-1, -1], moments[:, -1, -1]


def _solve_ridge(gram: Tensor, products: Tensor, penalties: Tensor) -> Tensor:
    """Return the coefficients as [regressor, band]. A regressor that is 0 gets 0."""
    solution: Tensor = torch.linalg.solve(gram + torch.diag_embed(penalties + 1e-12), products)
    return solution.T.float()
