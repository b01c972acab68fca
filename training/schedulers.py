"""The step spacings of ComfyUI's schedulers, as angles, for any model's noise range."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

Array = NDArray[np.float64]
# How often each spacing is drawn. `simple` stands for sgm_uniform too, which equals it.
_SCHEDULER_WEIGHTS = {
    "simple": 8,
    "normal": 2,
    "beta": 2,
    "warped": 3,
    "karras": 3,
    "exponential": 1,
    "kl_optimal": 1,
    "ddim_uniform": 1,
    "linear_quadratic": 1,
}


@dataclass(frozen=True)
class NoiseRange:
    """A model's noise levels. `kind` is flow, sd, ddpm or zero_snr; a run starts at `denoise`."""

    kind: str
    shift: float = 1.0
    denoise: float = 1.0

    def get_sigmas(self, times: Array) -> Array:
        """The sampler's σ at times from 0 to 1."""
        if self.kind == "flow":
            return self.shift * times / (1 + (self.shift - 1) * times)
        return np.exp(np.interp(times, np.linspace(0, 1, 1000), get_log_sigmas(self.kind)))

    def to_angles(self, sigmas: Array) -> Array:
        return np.arctan2(sigmas, 1 - sigmas if self.kind == "flow" else 1)

    @property
    def start_angle(self) -> float:
        return float(self.to_angles(self.get_sigmas(np.array(self.denoise))))


def draw_noise_range(kinds: tuple[str, ...], denoise: float) -> NoiseRange:
    shift = random.choice((3.0, math.exp(random.uniform(0, math.log(12)))))
    return NoiseRange(random.choice(kinds), shift, denoise)


def draw_angles(noise_range: NoiseRange, step_count: int) -> Array:
    """Return `step_count + 1` falling angles, from the range's start to 0."""
    (name,) = random.choices(list(_SCHEDULER_WEIGHTS), list(_SCHEDULER_WEIGHTS.values()))
    return get_angles(noise_range, step_count, name)


def get_angles(noise_range: NoiseRange, step_count: int, scheduler: str) -> Array:
    open_ramp, ramp = 1 - np.arange(step_count) / step_count, np.linspace(1, 0, step_count)
    low, high = noise_range.get_sigmas(np.array([1e-3, noise_range.denoise]))
    times: dict[str, Callable[[], Array]] = {
        "simple": lambda: open_ramp,
        "normal": lambda: 1e-3 + 0.999 * ramp,
        "ddim_uniform": lambda: 2e-3 + 0.998 * ramp,
        "beta": lambda: betaincinv(0.6, 0.6, open_ramp),
        "warped": lambda: (
            (1 - (1 - open_ramp) ** random.uniform(0.8, 1.8)) ** random.uniform(0.8, 2)
        ),
    }
    if scheduler in times:
        sigmas = noise_range.get_sigmas(noise_range.denoise * times[scheduler]())
    elif scheduler == "karras":
        sigmas = (ramp * high ** (1 / 7) + (1 - ramp) * low ** (1 / 7)) ** 7
    elif scheduler == "exponential":
        sigmas = np.geomspace(high, low, step_count)
    elif scheduler == "kl_optimal":
        sigmas = np.tan(ramp * math.atan(high) + (1 - ramp) * math.atan(low))
    else:
        progress = 1 - open_ramp
        sigmas = high * (1 - 0.05 * progress - 0.95 * (2 * progress - 1).clip(0) ** 2)
    return np.append(noise_range.to_angles(sigmas.clip(max=high)), 0.0)


def get_reference_angles(noise_range: NoiseRange, step_count: int) -> Array:
    """Dense at both ends, where guided predictions and fine detail change fastest.

    As in any run of many steps, the last model call is at the model's lowest σ.
    """
    lowest = noise_range.to_angles(noise_range.get_sigmas(np.array(1e-3)))
    angles = np.linspace(lowest, noise_range.start_angle, 4000)
    times = np.log((angles + 0.03) / (math.pi / 2 - angles + 0.005)) + 3 * angles
    return np.append(np.interp(np.linspace(times[-1], times[0], step_count), times, angles), 0.0)


@cache
def get_log_sigmas(kind: str) -> Array:
    betas = np.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2
    alphas = np.cumprod(1 - (np.linspace(1e-4, 0.02, 1000) if kind == "ddpm" else betas)) ** 0.5
    if kind == "zero_snr":
        alphas = (alphas[0] * (alphas - alphas[-1]) / (alphas[0] - alphas[-1])).clip(2.2e-4)
    log_sigmas: Array = np.log(alphas**-2 - 1) / 2
    return log_sigmas
