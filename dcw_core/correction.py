"""The differential correction in the wavelet domain, and the correctors that live for one run.

After a step has produced x, with D the clean prediction at the start of that step:

    x  <-  x + Σ_band P_band( Σ_term weight[band, term] · term )

P_band is a wavelet transform, the selection of one band, and the inverse transform. The paper's
term is x - D (Eq. 18-19). The others are backward differences of D over the last steps.
`FixedWeightCorrector` gets its weights before the run. The default's `LearnedEulerCorrector`
computes them from the run, has D as a further term, and replaces a deterministic step by Euler's.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .tensors import to_compute_dtype, validate_tensors
from .validation import Finite, validate_value
from .wavelets import add_bands
from .wavelets.filters import MAX_LEVELS, LevelCount


def correct(
    x: Tensor,
    denoised: Tensor,
    low: float,
    high: float | Sequence[float],
    *,
    wavelet: str = "haar",
    dims: Sequence[int] | None = None,
) -> Tensor:
    """Eq. 18-19: `x + Σ λ_band · P_band(x - denoised)`, as a new tensor without gradients.

    Args:
        x: The state after a step, of any rank. Half precision is computed in fp32.
        denoised: The clean prediction at the start of that step, of the same shape.
        low: λ for the low band.
        high: λ for the detail of one level, or one λ per level, the finest first.
        wavelet: A discrete PyWavelets wavelet.
        dims: The one or two axes to transform. By default the last two.
    """
    validate_tensors(x=x, denoised=denoised)
    state = to_compute_dtype(x, x)
    difference, lambdas = _subtract_prediction(state, denoised), _list_lambdas(low, high)
    result = add_bands(state, [difference], [lambdas], wavelet=wavelet, dims=dims, overwrite=True)
    return result if result.dtype == x.dtype else result.to(x.dtype)


def split_bands(
    signal: Tensor, levels: int, *, wavelet: str = "haar", dims: Sequence[int] | None = None
) -> list[Tensor]:
    """`P_band(signal)`, of its shape, for 1 to 4 detail `levels` from the finest, then the low."""
    validate_tensors(signal=signal)
    selections = torch.eye(validate_value("levels", levels, LevelCount) + 1).tolist()
    zero = torch.zeros_like(signal)
    return [add_bands(zero, [signal], [row], wavelet=wavelet, dims=dims) for row in selections]


# The weights of each corrected step as [term][band], by its σ and σ'.
AppliedWeights = dict[tuple[float, float], Tensor | Sequence[Sequence[float]]]


class Corrector:
    """Corrects one run. Call `begin` as each step starts, and `end` when it is done.

    This base class skips every step.

    Attributes:
        sigma: The σ at which the current step began.
        applied_weights: The weights of the corrected steps: the first stream's batch mean.
    """

    def __init__(self) -> None:
        self.sigma = 0.0
        self.applied_weights: AppliedWeights = {}

    def begin(self, denoised: Tensor, sigma: float, x: Tensor | None = None) -> None:
        """Start a step.

        Args:
            denoised: The model's clean prediction. It must not be edited afterwards.
            sigma: The sampler's σ at the start of the step.
            x: The state that the model was given. A corrector from `Schedule.corrector` that never
                gets it uses the previous result of `end`.
        """
        self.sigma = sigma

    def end(self, x: Tensor, sigma_next: float, mask: Tensor | None = None) -> Tensor:
        """Return the corrected state as a new tensor, or `x` itself if the step is skipped.

        Args:
            x: The state after the sampler's step, of the prediction's shape.
            sigma_next: The sampler's σ at the end of the step.
            mask: Multiplies the correction. From 0 to 1, and broadcastable to `x`.
        """
        return x


class Weights(NamedTuple):
    """One step's fixed weights.

    Attributes:
        terms: λ for x - D, then optionally μ₁ for D - D₁ and μ₂ for D₁ - D₂, where D₁ and D₂ are
            the predictions of the two steps before. Each has one value per band, the finest first.
        denoised_scale: The factor on D in λ's term.
    """

    terms: Sequence[Sequence[float]]
    denoised_scale: float = 1.0


# A run's weights for the step between two σ, or None where that step is skipped.
WeightFunction = Callable[[float, float], Weights | None]
# `add_bands`, or a replacement for it that knows the wavelet and the latent's layout.
AddBands = Callable[[Tensor, Sequence[Tensor], Sequence[Sequence[float]]], Tensor]


class FixedWeightCorrector(Corrector):
    """Applies the weights of a `WeightFunction`. Without `has_history`, only λ's term is formed.

    A step to σ = 0 ends in D itself, so there λ's term uses the state that the step began with.
    Such a step is corrected only with `has_history`, and only if it is among `sigmas`.
    """

    def __init__(
        self,
        weight_function: WeightFunction,
        add_bands: AddBands = add_bands,
        sigmas: Sequence[float] = (),
        has_history: bool = True,
    ) -> None:
        super().__init__()
        self._weight_function, self._add_bands = weight_function, add_bands
        self._has_history = has_history
        self._last_step_sigmas = [sigma for sigma, end in pairwise(sigmas) if end == 0]
        self._denoised: Tensor | None = None
        self._differences: list[Tensor] = []
        self._last_step_start: Tensor | None = None

    def begin(self, denoised: Tensor, sigma: float, x: Tensor | None = None) -> None:
        previous = self._denoised if self._has_history else None
        denoised = to_compute_dtype(denoised, denoised)
        if previous is not None and previous.shape == denoised.shape and sigma < self.sigma:
            self._differences = [denoised - previous, *self._differences[:1]]
        else:
            self._differences, self._last_step_start = [], None
        self._denoised, self.sigma = denoised, sigma

    def end(self, x: Tensor, sigma_next: float, mask: Tensor | None = None) -> Tensor:
        if self._denoised is None or sigma_next >= self.sigma:
            self._denoised = None
            return x
        validate_tensors(x=x, denoised=self._denoised)
        if sigma_next > 0:
            self._last_step_start = None
        corrected, weights = x, self.get_weights(x, sigma_next)
        if weights is not None and (sigma_next > 0 or self._last_step_start is not None):
            terms = self.get_terms(x, weights.denoised_scale)
            self.applied_weights[self.sigma, sigma_next] = weights.terms[: len(terms)]
            corrected = self._add_bands(x, terms, weights.terms)
        del self._differences[1:]
        precedes_zero = self._has_history and sigma_next in self._last_step_sigmas
        self._last_step_start = corrected.detach().clone() if precedes_zero else None
        return corrected if mask is None or corrected is x else torch.lerp(x, corrected, mask.to(x))

    def get_weights(self, x: Tensor, sigma_next: float) -> Weights | None:
        """Return the weights of the step that ended in `x`, or None to skip it."""
        return self._weight_function(self.sigma, sigma_next)

    def get_terms(self, x: Tensor, denoised_scale: float) -> list[Tensor]:
        """Return the paper's term, then the prediction's last difference, then the one before."""
        if self._denoised is None:
            raise RuntimeError("No step has begun. Call begin first.")
        state = x if self._last_step_start is None else self._last_step_start
        return [_subtract_prediction(state, self._denoised, denoised_scale), *self._differences]


def _subtract_prediction(x: Tensor, denoised: Tensor, denoised_scale: float = 1.0) -> Tensor:
    return torch.sub(to_compute_dtype(x, x), to_compute_dtype(denoised, x), alpha=denoised_scale)


def _list_lambdas(low: float, high: float | Sequence[float]) -> list[float]:
    highs = high if isinstance(high, Sequence) else (high,)
    if not 1 <= len(highs) <= MAX_LEVELS:
        raise ValueError(f"high must hold 1 to {MAX_LEVELS} levels, not {len(highs)}.")
    return [*(validate_value("high", h, Finite) for h in highs), validate_value("low", low, Finite)]
