"""The linear-β, cosine and linear log-SNR noise schedules, as log-SNR from clean to noisy."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from .noise_levels import alpha_bars_from_betas, betas_from_alpha_bars, log_snr_from_alpha_bar
from .validation import Finite, Fraction, validate_value

MAX_TIMESTEPS = 10_000
_Beta = Annotated[Finite, Field(ge=1e-8, le=0.999)]
_LogSnr = Annotated[Finite, Field(ge=-40, le=40)]
_Count = Annotated[int, Field(strict=True, ge=1, le=MAX_TIMESTEPS)]


def compute_linear_log_snrs(beta_start: float, beta_end: float, timesteps: int) -> list[float]:
    """β increases linearly from `beta_start` to `beta_end`.

    As in Nichol and Dhariwal's, these are for 1,000 timesteps, and are scaled by 1000 / `timesteps`
    unless a β would reach 1.
    """
    start = validate_value("beta_start", beta_start, _Beta)
    end = validate_value("beta_end", beta_end, _Beta)
    betas = np.linspace(start, end, validate_value("timesteps", timesteps, _Count, gt=1))
    scaled = betas * (1000 / timesteps)
    return _compute_log_snrs((scaled if scaled.max() < 1 else betas).tolist())


def compute_cosine_log_snrs(cosine_offset: float, timesteps: int) -> list[float]:
    """ᾱ follows a squared cosine. As in Nichol and Dhariwal's, β is clamped to 0.999."""
    offset = validate_value("cosine_offset", cosine_offset, Fraction)
    times = np.linspace(0, 1, validate_value("timesteps", timesteps, _Count, gt=1) + 1)
    curve = np.cos((times + offset) / (1 + offset) * math.pi / 2) ** 2
    betas = betas_from_alpha_bars((curve[1:] / curve[0]).tolist())
    return _compute_log_snrs([min(beta, 0.999) for beta in betas])


def compute_log_snr_line(log_snr_max: float, log_snr_min: float) -> list[float]:
    """Two points suffice, since `resample_log_snrs` interpolates linearly."""
    maximum = validate_value("log_snr_max", log_snr_max, _LogSnr)
    if maximum <= validate_value("log_snr_min", log_snr_min, _LogSnr):
        raise ValueError(f"log_snr_max ({maximum:g}) must be above log_snr_min ({log_snr_min:g}).")
    return [maximum, log_snr_min]


def resample_log_snrs(
    log_snrs: Sequence[float], steps: int, min_log_snr: float, max_log_snr: float
) -> list[float]:
    """Return the increasing log-SNR of `steps` evenly spaced timesteps within the given range.

    `log_snrs` must overlap the range. It is cropped first, since clamping would repeat a value.
    """
    ascending = [value for value in reversed(log_snrs) if math.isfinite(value)]
    positions = np.arange(len(ascending))
    first, last = np.interp([min_log_snr, max_log_snr], ascending, positions)
    spaced = np.linspace(first, last, validate_value("steps", steps, _Count))
    return [float(value) for value in np.interp(spaced, positions, ascending)]


def _compute_log_snrs(betas: Sequence[float]) -> list[float]:
    return [log_snr_from_alpha_bar(alpha_bar) for alpha_bar in alpha_bars_from_betas(betas)]
