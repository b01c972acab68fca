"""Conversions among the ways to state a noise level.

`sigma` is k-diffusion's σ, of a state `x0 + σ·noise`. It equals the noise-to-signal ratio.
"""

import math
from collections.abc import Iterable
from itertools import accumulate, pairwise
from operator import mul


def alpha_bars_from_betas(betas: Iterable[float]) -> list[float]:
    return list(accumulate((1 - beta for beta in betas), mul))


def betas_from_alpha_bars(alpha_bars: Iterable[float]) -> list[float]:
    return [1 - current / previous for previous, current in pairwise([1.0, *alpha_bars])]


def snr_from_alpha_bar(alpha_bar: float) -> float:
    return alpha_bar / (1 - alpha_bar) if alpha_bar < 1 else math.inf


def log_snr_from_alpha_bar(alpha_bar: float) -> float:
    return log_snr_from_sigma(sigma_from_alpha_bar(alpha_bar))


def alpha_bar_from_log_snr(log_snr: float) -> float:
    return alpha_bar_from_sigma(sigma_from_log_snr(log_snr))


def sigma_from_alpha_bar(alpha_bar: float) -> float:
    return 1 / math.sqrt(snr_from_alpha_bar(alpha_bar)) if alpha_bar > 0 else math.inf


def alpha_bar_from_sigma(sigma: float) -> float:
    return 1 / (1 + sigma * sigma)


def sigma_from_log_snr(log_snr: float) -> float:
    return math.exp(-log_snr / 2)


def log_snr_from_sigma(sigma: float) -> float:
    return -2 * math.log(sigma) if sigma > 0 else math.inf


def sigma_from_flow(time: float) -> float:
    """For a flow state `(1 - time)·x0 + time·noise`."""
    return time / (1 - time) if time < 1 else math.inf


def flow_from_sigma(sigma: float) -> float:
    return sigma / (1 + sigma) if sigma < math.inf else 1.0


def get_posterior_std(sigma: float, sigma_next: float) -> float:
    """The reverse step's standard deviation (Eq. 3), in variance-preserving coordinates."""
    ratio = sigma_next / sigma
    return sigma_next * math.sqrt((1 - ratio * ratio) * alpha_bar_from_sigma(sigma_next))
