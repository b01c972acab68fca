"""A model's parametrisation and noise range, and the quantities that follow from them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from .noise_levels import flow_from_sigma, sigma_from_flow

# A σ within fp32 rounding error of a boundary counts as equal to it.
_TOLERANCE = 1e-6


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """Every σ here and in a schedule's arguments is the sampler's own.

    Attributes:
        sigma_max: The model's highest σ, and `sigma_min` its lowest.
        flow: Whether the state is `(1 - σ)·x0 + σ·noise`, and not `x0 + σ·noise`.
        guidance: The CFG scale.
        noise_scale: The model's own factor on its noise.
        resumes: Whether the run is a later stage of one that began at `sigma_max`.
        family: The model's architecture and latent format, which a calibrated schedule checks.
        percent_to_sigma: Maps 0 to the σ at the start of denoising, and 1 to that at its end.
    """

    sigma_max: float
    sigma_min: float = 0.003
    flow: bool = False
    guidance: float = 1.0
    noise_scale: float = 1.0
    resumes: bool = False
    family: str = ""
    percent_to_sigma: Callable[[float], float] | None = None

    def get_noise_ratio(self, sigma: float) -> float:
        """σ over the signal scale: the noise-to-signal ratio, without `noise_scale`."""
        return sigma_from_flow(sigma) if self.flow else sigma

    def get_noise_angle(self, sigma: float) -> float:
        """atan(noise / signal) in radians: π/2 for pure noise, and 0 for a clean sample."""
        return math.atan(self.get_noise_ratio(sigma) * self.noise_scale)

    def is_decreasing(self, sigmas: Sequence[float]) -> bool:
        """Whether `sigmas` decrease strictly, over two steps or more."""
        ratios = [self.get_noise_ratio(sigma) for sigma in sigmas]
        return len(sigmas) > 2 and all(a > b >= 0 for a, b in pairwise(ratios))

    def validate_sigmas(self, sigmas: Sequence[float]) -> None:
        """Raise if `sigmas` or `sigma_max` contradict `flow`."""
        largest = max([self.sigma_max, *sigmas])
        if self.flow and largest > 1 + _TOLERANCE:
            raise ValueError(f"flow is True, but σ reaches {largest:g}. A flow model's ends at 1.")
        if not self.flow and 0.99 <= largest <= 1 + _TOLERANCE:
            raise ValueError(
                f"flow is False, but σ reaches only {largest:g}, as on a flow model. Pass "
                "flow=True, or give the model's own highest σ as sigma_max."
            )

    def get_sigma_at_ratio(self, ratio: float) -> float:
        return flow_from_sigma(ratio) if self.flow else ratio

    def get_flow_time(self, sigma: float) -> float:
        """The σ, from 0 to 1, at which a flow model has the same noise-to-signal ratio."""
        return min(sigma, 1.0) if self.flow else flow_from_sigma(sigma)

    def get_signal_scale(self, sigma: float) -> float:
        """The factor on the clean sample in the state at `sigma`."""
        return 1 - sigma if self.flow else 1.0

    def get_noise_std(self, sigma: float) -> float:
        return sigma * self.noise_scale

    def get_state_std(self, sigma: float) -> float:
        """The state's standard deviation, for a clean sample of unit variance."""
        return math.hypot(self.get_signal_scale(sigma), self.get_noise_std(sigma))

    def get_denoised_scale(self, sigma: float, sigma_next: float) -> float:
        """The factor on the prediction in the paper's term: the signal scale of its state."""
        return self.get_signal_scale(sigma_next or sigma)

    def get_euler_coefficients(
        self, sigma: float, sigma_next: float, noise_retention: float
    ) -> tuple[float, float]:
        """The factors on the state and on the prediction, in a step that keeps that much noise."""
        state_factor = noise_retention * sigma_next / sigma
        signal, signal_next = self.get_signal_scale(sigma), self.get_signal_scale(sigma_next)
        return state_factor, signal_next - state_factor * signal

    def get_sigma_at_percent(self, percent: float) -> float:
        if self.percent_to_sigma is None:
            raise ValueError("A percent or a threshold needs Conditions.percent_to_sigma.")
        return self.percent_to_sigma(percent)

    def is_past_percent(self, sigma: float, percent: float) -> bool:
        """Whether `sigma` lies beyond this fraction of the denoising."""
        if percent <= 0 or percent >= 1:
            return percent <= 0
        return sigma < self.get_sigma_at_percent(percent) * (1 - _TOLERANCE)

    def has_reached_percent(self, sigma: float, percent: float) -> bool:
        """Whether `sigma` lies at or beyond this fraction of the denoising."""
        return self.is_past_percent(sigma * (1 - 2 * _TOLERANCE), percent)
