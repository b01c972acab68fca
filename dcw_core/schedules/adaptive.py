"""The `adaptive` form: each step's factors on `low` and `high`. docs/method.md derives them.

A step's factor follows Euler's attenuation of the amplitude in that step, and a dry run gives the
sampler's attenuation relative to Euler's. `ratio` is a noise-to-signal ratio.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..conditions import Conditions
from ..correction import Corrector
from ..dry_run import EULER, Sampler, profile_sampler

# The standard deviations of an image's frequency components, from the lowest to the highest.
_COARSEST_STD, _LOW_BAND_STD, _HIGH_BAND_STD, _FINEST_STD = 25.0, 4.0, 2.0, 0.8
# A flow model has no highest noise level to bound _COARSEST_STD by, so it gets that of SD's range.
_FLOW_COARSEST_STD = 5.0
# So that the paper's 0.05 and 0.01 restore a 10-step run's amplitude.
_VARIANCE_SCALE = 1.2
# A trained network attenuates even where an exact denoiser does not, by this fraction of Euler's.
_NETWORK_ATTENUATION = 0.15
# The largest attenuation of a step that halves σ. Such a step gets a factor of about 1.
_TYPICAL_ATTENUATION = 1 - math.sqrt(8) / 3
# A model removes a limited amount of added noise, so the longest steps' factors saturate.
_MAX_FACTOR = 3.0
# The dry run's Gaussian data. It has enough values to measure a stochastic sampler.
_DATA_SHAPE = (1, 4, 64, 256)
_DATA_LOG_STDS = (math.log(0.4), math.log(12.0))


class AdaptiveScale(NamedTuple):
    """Properties of a whole run.

    Attributes:
        relative_attenuation: The sampler's attenuation of the amplitude. It is 1 for Euler.
        is_ancestral: As in `SamplerProfile`.
        coarsest_std: The standard deviation of the largest component that the correction affects.
    """

    relative_attenuation: float
    is_ancestral: bool
    coarsest_std: float


def measure_scale(
    sigmas: Sequence[float], conditions: Conditions, sampler: Sampler, start_percent: float
) -> AdaptiveScale:
    """Dry-run `sampler` on the longest decreasing segment of `sigmas`. See `Strategy` too."""
    segment = max(_split_decreasing(sigmas, conditions), key=len, default=[])
    is_ancestral = profile_sampler(sampler, segment, conditions).is_ancestral
    euler_attenuation = max(_measure_attenuation(EULER, segment, conditions), 1e-6)
    relative = min(_measure_attenuation(sampler, segment, conditions) / euler_attenuation, 2.0)
    # A sampler that attenuates little may overshoot on some steps, so its multiplier is squared.
    relative = max(relative * min(max(relative, 0), 1), _NETWORK_ATTENUATION * (1 + relative), 0.0)
    start_sigma = conditions.sigma_max if conditions.resumes else max(sigmas)
    if start_percent > 0:
        start_sigma = min(start_sigma, conditions.get_sigma_at_percent(start_percent))
    # The largest component must reach an SNR of 1 well after the first corrected step.
    max_std = _FLOW_COARSEST_STD if conditions.flow else _COARSEST_STD
    std = min(max_std, conditions.get_noise_ratio(start_sigma) / 3)
    return AdaptiveScale(relative, is_ancestral, max(std, 1e-3))


def get_variance_factors(
    ratio: float, ratio_next: float, scale: AdaptiveScale
) -> tuple[float, float]:
    """Return the factors of the low and the high band."""
    get_factor = partial(_get_factor, ratio, ratio_next)
    multiplier = _VARIANCE_SCALE * scale.relative_attenuation
    if scale.is_ancestral:
        # Injected noise soon replaces a correction, so a band is corrected near its SNR of 1.
        return get_factor(_LOW_BAND_STD, multiplier), 1.5 * get_factor(_HIGH_BAND_STD, multiplier)
    # The earlier a correction is, the more of it remains as noise, which the low band subtracts.
    coarse = get_factor(scale.coarsest_std)
    residual_noise = scale.coarsest_std / 13 * get_factor(_FINEST_STD)
    detail = 1.5 * get_factor(_HIGH_BAND_STD)
    return multiplier * (coarse - residual_noise), multiplier * (coarse + detail)


def get_uniform_factor(ratio: float, ratio_next: float, scale: AdaptiveScale) -> float:
    """For the constant and piecewise strategies: by a step's length, at any noise level."""
    length = (1 - ratio_next / ratio) / 0.5
    # They act on every step and the variance strategy on a few, so a quarter gives a similar sum.
    return scale.relative_attenuation * min(length**2, 1.5) / 4


def _get_factor(ratio: float, ratio_next: float, std: float, multiplier: float = 1.0) -> float:
    """Euler scales a component's amplitude by the cosine of the change in atan(ratio / std)."""
    attenuation = 1 - math.cos(math.atan(ratio / std) - math.atan(ratio_next / std))
    return _MAX_FACTOR * math.tanh(multiplier * attenuation / _TYPICAL_ATTENUATION / _MAX_FACTOR)


def _measure_attenuation(
    sampler: Sampler, sigmas: Sequence[float], conditions: Conditions
) -> float:
    """Return log(exact amplitude / sampled amplitude) of Gaussian data, at the last σ above 0."""
    stds = torch.linspace(*_DATA_LOG_STDS, _DATA_SHAPE[2]).exp()[:, None]
    log_ratios: list[float] = []

    def get_variance(sigma: float) -> Tensor:
        signal = conditions.get_signal_scale(sigma) * stds
        return signal.square() + conditions.get_noise_std(sigma) ** 2

    def get_power_ratio(x: Tensor, sigma: float) -> Tensor:
        return get_variance(sigma) / x.square().mean((0, 1, 3))[:, None]

    def denoise(x: Tensor, sigma: float) -> Tensor:
        return x * (conditions.get_signal_scale(sigma) * stds.square() / get_variance(sigma))

    class Recorder(Corrector):
        def end(self, x: Tensor, sigma_next: float, mask: Tensor | None = None) -> Tensor:
            if sigma_next == (sigmas[-1] or sigmas[-2]):
                log_ratios.append(float(get_power_ratio(x, sigma_next).log().mean()) / 2)
            return x

    noise = torch.randn(_DATA_SHAPE, generator=torch.Generator().manual_seed(1))
    sampler.run(denoise, noise * get_power_ratio(noise, sigmas[0]).sqrt(), sigmas, Recorder())
    return log_ratios[0]


def _split_decreasing(sigmas: Sequence[float], conditions: Conditions) -> Iterator[list[float]]:
    get_ratio = conditions.get_noise_ratio
    groups = groupby(pairwise(sigmas), lambda step: 0 <= get_ratio(step[1]) < get_ratio(step[0]))
    for is_decreasing, steps in groups:
        if is_decreasing:
            first, *others = steps
            yield [*first, *(sigma_next for _, sigma_next in others)]
