"""The reference solution: a fourth-order solve on the same noise as a run, stochastic or not."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..conditions import Conditions
from ..correction import Corrector
from ..dry_run import Denoise

# Above this noise-to-signal ratio a prediction hardly changes, so the spacing saturates.
_SATURATION_RATIO = 50.0
_GAUSS_POINTS = (0.5 - 0.5 / 3**0.5, 0.5 + 0.5 / 3**0.5)


class NoiseInjection(NamedTuple):
    """A step turns the state's noise into `retention · noise + injected`."""

    retention: float
    injected: Tensor


class NoiseRecorder(Corrector):
    """Fills `injections`, by each step's last σ, in a run from `x` on a model that predicts 0."""

    def __init__(
        self,
        x: Tensor,
        sigma: float,
        injections: dict[float, NoiseInjection],
        on_begin: Callable[[], None],
    ) -> None:
        super().__init__()
        self._noise, self._injections, self._on_begin = x / sigma, injections, on_begin

    def begin(self, denoised: Tensor, sigma: float, x: Tensor | None = None) -> None:
        self._on_begin()

    def end(self, x: Tensor, sigma_next: float, mask: Tensor | None = None) -> Tensor:
        if sigma_next > 0:
            previous, self._noise = self._noise, x / sigma_next
            retention = float((previous * self._noise).sum() / previous.square().sum())
            if torch.add(self._noise, previous, alpha=-retention).square().mean() > 1e-4:
                retention = min(max(retention, 0.01), 0.9999)
                injected = (self._noise - retention * previous).cpu()
                self._injections[sigma_next] = NoiseInjection(retention, injected)
        return x


def add_noise(
    x: Tensor, sigma: float, sigma_higher: float, noise: Tensor, conditions: Conditions
) -> Tensor:
    """Diffuse the state `x` from `sigma` to `sigma_higher`, with unit `noise` of its shape."""
    scale = conditions.get_signal_scale(sigma_higher) / conditions.get_signal_scale(sigma)
    noise_std = conditions.noise_scale * math.sqrt(sigma_higher**2 - (scale * sigma) ** 2)
    return scale * x + noise_std * noise


def get_substep_sigmas(
    sigmas: Sequence[float], conditions: Conditions, call_count: int
) -> list[list[float]]:
    """Each step's σ from its start to its end, for `call_count` model calls in total.

    The spacing is Karras's with ρ = 5. If `sigmas` end in 0, the last call is at the model's
    `sigma_min` or below, as in any long run.
    """
    to_zero = sigmas[-1] == 0
    knots = [*sigmas[:-1], min(sigmas[-2], conditions.sigma_min) if to_zero else sigmas[-1]]
    positions = np.array(
        [(_get_amplitude_snr(sigma, conditions) + 1 / _SATURATION_RATIO) ** -0.2 for sigma in knots]
    )
    widths = -np.diff(positions)
    counts = (widths > 0).astype(int)
    for _ in range(call_count - to_zero - counts.sum()):
        counts[np.argmax(widths / counts.clip(min=1))] += 1
    substep_sigmas = []
    for step, (count, (start, end)) in enumerate(zip(counts, pairwise(positions), strict=True)):
        snrs = np.linspace(start, end, count + 1)[1:-1] ** -5 - 1 / _SATURATION_RATIO
        inner_sigmas = [conditions.get_sigma_at_ratio(1 / snr) for snr in snrs.tolist()]
        substep_sigmas.append([knots[step], *inner_sigmas, knots[step + 1]][: count + 1])
    if to_zero:
        substep_sigmas[-1].append(0.0)
    return substep_sigmas


def solve_reference(
    denoise: Denoise,
    x: Tensor,
    substep_sigmas: Sequence[Sequence[float]],
    conditions: Conditions,
    noise_injections: Mapping[float, NoiseInjection],
) -> Iterator[Tensor]:
    """Yield the state after each of the run's steps, by an Adams predictor-corrector method.

    Args:
        denoise: The model.
        x: The initial state.
        substep_sigmas: From `get_substep_sigmas`.
        conditions: The model's parametrisation.
        noise_injections: Those of the run's stochastic steps, by the σ of each step's end.
    """
    generator = torch.Generator().manual_seed(1)
    history: list[tuple[float, Tensor]] = []
    # The last substep: its update without the prediction, the prediction's factor, and its SNRs.
    substep: tuple[Tensor, float, float, float] | None = None
    for step_sigmas in substep_sigmas:
        times = [
            _get_time(_get_amplitude_snr(sigma, conditions)) for sigma in step_sigmas if sigma > 0
        ]
        injection = noise_injections.get(step_sigmas[-1])
        bridge = _split_injection(injection, times, generator) if injection else None
        for time, (sigma, sigma_next) in zip(times, pairwise(step_sigmas), strict=False):
            history = [(time, denoise(x, sigma)), *history[:3]]
            if sigma_next == 0:
                x = history[0][1]
                break
            if substep is not None:  # Adams-Moulton: repeat it with the new prediction.
                x = _take_substep(history, *substep)
            retention, injected = next(bridge) if bridge else (1.0, None)
            state_factor, denoised_factor = conditions.get_euler_coefficients(
                sigma, sigma_next, retention
            )
            base = (
                state_factor * x
                if injected is None
                else state_factor * x + sigma_next * injected.to(x)
            )
            snr, snr_next = (
                _get_amplitude_snr(sigma, conditions),
                _get_amplitude_snr(sigma_next, conditions),
            )
            substep = base, denoised_factor, snr, snr_next
            del history[3:]
            x = _take_substep(history, *substep)
        yield x


def _get_amplitude_snr(sigma: float, conditions: Conditions) -> float:
    return conditions.get_signal_scale(sigma) / sigma


def _get_time(snr: float) -> float:
    """The solver's independent variable: a log-SNR that is finite for pure noise."""
    return math.log(snr + 1 / _SATURATION_RATIO)


def _take_substep(
    history: list[tuple[float, Tensor]], base: Tensor, factor: float, snr: float, snr_next: float
) -> Tensor:
    """`base` plus `factor` times the substep's mean of the polynomial through the predictions."""
    nodes = [_get_time(snr + fraction * (snr_next - snr)) for fraction in _GAUSS_POINTS]
    x = base.clone()
    for time, denoised in history:
        others = [other for other, _ in history if other != time]
        basis = [math.prod((node - other) / (time - other) for other in others) for node in nodes]
        x.add_(denoised, alpha=factor * sum(basis) / 2)
    return x


def _split_injection(
    injection: NoiseInjection, times: list[float], generator: torch.Generator
) -> Iterator[NoiseInjection]:
    """A Brownian bridge: parts that are independent, but together exactly `injection`."""
    injected = injection.injected
    # 1, unless the sampler or the model scales its noise.
    noise_scale = float(injected.square().mean() / (1 - injection.retention**2)) ** 0.5
    # The retention from each time to the step's end.
    retentions = [
        injection.retention ** ((times[-1] - time) / (times[-1] - times[0])) for time in times
    ]
    for retention, retention_next in pairwise(retentions):
        # Given what the remaining parts must add up to, this part's mean and variance.
        variance, total = 1 - (retention / retention_next) ** 2, 1 - retention**2
        covariance = retention_next * variance
        std = noise_scale * math.sqrt(max(0.0, variance - covariance**2 / total))
        part = torch.randn(injected.shape, generator=generator).mul_(std)
        part.add_(injected, alpha=covariance / total)
        injected = torch.add(injected, part, alpha=-retention_next)
        yield NoiseInjection(retention / retention_next, part)
