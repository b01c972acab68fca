"""The paper's three strategies for λ (Eq. 20-21, Eq. 42-43 and Appendix D), in each form."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ..conditions import Conditions
from ..correction import WeightFunction, Weights
from ..dry_run import Sampler
from ..noise_levels import alpha_bar_from_sigma, get_posterior_std
from ..validation import Fraction, validate_choice
from ..wavelets.filters import MAX_LEVELS
from . import adaptive
from .adaptive import AdaptiveScale
from .schedule import FixedWeightSchedule, Weight


@dataclass(frozen=True, kw_only=True)
class Strategy(FixedWeightSchedule):
    """λ of each band as a constant times a factor per step. A subclass gives the factors.

    Attributes:
        low: The constant for the low band, and `high` that for every detail band.
        form: One of `forms`. docs/method.md has the factors of each.
        start_percent: The fraction of the denoising at which the correction starts, and
            `end_percent` that at which it ends.
    """

    forms: ClassVar[tuple[str, ...]] = ("adaptive", "literal")
    low: Weight = 0.05
    high: Weight = 0.01
    form: str = "adaptive"
    start_percent: Fraction = 0.0
    end_percent: Fraction = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_choice("form", self.form, self.forms)
        if (start := self.start_percent) > (end := self.end_percent):
            raise ValueError(f"start_percent ({start:g}) is after end_percent ({end:g}).")

    def validate_model(self, conditions: Conditions, max_levels: int = MAX_LEVELS) -> None:
        super().validate_model(conditions)
        if self.levels > max_levels:
            raise ValueError(f"levels is {self.levels}, but this latent supports {max_levels}.")

    @property
    def uses_stored_layout(self) -> bool:
        return self.form != "adaptive"

    def describe(self) -> str:
        window = (self.start_percent, self.end_percent)
        return (
            f"{self.kind} schedule ({self.form}, low {self.low:g}, high {self.high:g}, "
            f"{self.wavelet} x{self.levels}"
            + (")" if window == (0, 1) else ", from {:.0%} to {:.0%})".format(*window))
        )

    def get_weight_function(
        self, sigmas: Sequence[float], conditions: Conditions, sampler: Sampler
    ) -> WeightFunction:
        scale = None
        if self.form == "adaptive":
            scale = adaptive.measure_scale(sigmas, conditions, sampler, self.start_percent)

        def get_weights(sigma: float, sigma_next: float) -> Weights | None:
            ratio, ratio_next = map(conditions.get_noise_ratio, (sigma, sigma_next))
            has_started = conditions.has_reached_percent(sigma, self.start_percent)
            has_ended = conditions.is_past_percent(sigma, self.end_percent)
            if not (0 < ratio_next < ratio and has_started) or has_ended:
                return None
            low, high = self._get_factors(sigma, sigma_next, conditions, scale)
            bands = [*[self.high * high] * self.levels, self.low * low]
            return Weights([bands], self._get_denoised_scale(sigma_next, conditions))

        return get_weights

    @abstractmethod
    def _get_factors(
        self, sigma: float, sigma_next: float, conditions: Conditions, scale: AdaptiveScale | None
    ) -> tuple[float, float]:
        """The factors on `low` and on `high`. Only the adaptive form has a `scale`."""

    def _get_denoised_scale(self, sigma_next: float, conditions: Conditions) -> float:
        # On a flow model `x - denoised` holds signal as well as noise. Scaling the prediction as
        # the state scales it leaves only the noise, as on every other model.
        return conditions.get_signal_scale(sigma_next) if self.form == "adaptive" else 1.0


@dataclass(frozen=True, kw_only=True)
class Variance(Strategy):
    """The low band early and the high band late, by the noise level."""

    kind = "variance"
    forms = ("adaptive", "edm", "ddpm")

    def _get_factors(
        self, sigma: float, sigma_next: float, conditions: Conditions, scale: AdaptiveScale | None
    ) -> tuple[float, float]:
        ratios = conditions.get_noise_ratio(sigma), conditions.get_noise_ratio(sigma_next)
        if scale is not None:
            return adaptive.get_variance_factors(*ratios, scale)
        low = sigma / conditions.sigma_max if self.form == "edm" else get_posterior_std(*ratios)
        return low, 1 - low  # Eq. 20, and Eq. 21 as the paper's prose has it.

    def _get_denoised_scale(self, sigma_next: float, conditions: Conditions) -> float:
        if self.form != "ddpm":
            return super()._get_denoised_scale(sigma_next, conditions)
        # Eq. 17 holds for the variance-preserving state, which is smaller than the sampler's.
        alpha_bar = alpha_bar_from_sigma(conditions.get_noise_ratio(sigma_next))
        return conditions.get_signal_scale(sigma_next) / math.sqrt(alpha_bar)


@dataclass(frozen=True, kw_only=True)
class Constant(Strategy):
    """Both bands throughout."""

    kind = "constant"

    def _get_factors(
        self, sigma: float, sigma_next: float, conditions: Conditions, scale: AdaptiveScale | None
    ) -> tuple[float, float]:
        ratios = conditions.get_noise_ratio(sigma), conditions.get_noise_ratio(sigma_next)
        factor = 1.0 if scale is None else adaptive.get_uniform_factor(*ratios, scale)
        return factor, factor


@dataclass(frozen=True, kw_only=True)
class Piecewise(Constant):
    """Eq. 42-43: the low band up to `threshold`, a fraction of the denoising; then the high."""

    kind = "piecewise"
    threshold: Fraction = 0.5

    def describe(self) -> str:
        return f"{super().describe()} switching at {self.threshold:.0%}"

    def _get_factors(
        self, sigma: float, sigma_next: float, conditions: Conditions, scale: AdaptiveScale | None
    ) -> tuple[float, float]:
        low, high = super()._get_factors(sigma, sigma_next, conditions, scale)
        return (0.0, high) if conditions.is_past_percent(sigma, self.threshold) else (low, 0.0)


STRATEGIES = (Variance, Piecewise, Constant)
