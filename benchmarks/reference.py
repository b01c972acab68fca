"""The benchmarks' reference solver. It shares no code with the package under test.

With `snr = α / σ`, the scaled state `x / σ` equals `snr · x0 + noise`, and the sampling ODE is
`d(x / σ) / d snr = denoised`. A stochastic sampler also replaces a part of `noise` in each step.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Keeps the time variable finite at pure noise, where `snr` is 0.
_SNR_OFFSET = 0.02
# The relative distance from a switch at which the model is evaluated, to be on one side of it.
_SWITCH_MARGIN = 1e-5


class NoiseInjection(NamedTuple):
    """A step maps the state's unit-variance noise to `retention · noise + injected`."""

    retention: float
    injected: Tensor | float


_NO_INJECTION = NoiseInjection(1.0, 0.0)


@dataclass(frozen=True)
class ReferenceGrid:
    """The substeps of a reference solution.

    Attributes:
        segments: Decreasing sigmas from the start to the end of each step of the short run.
        switch_sigmas: Points of `segments` at which the prediction is discontinuous.
    """

    segments: list[list[float]]
    switch_sigmas: Sequence[float]
    is_flow: bool

    @classmethod
    def from_sigmas(
        cls, sigmas: Sequence[float], switch_sigmas: Sequence[float], is_flow: bool, call_count: int
    ) -> "ReferenceGrid":
        """Subdivide positive, decreasing `sigmas` into at least `call_count` substeps.

        They are about uniform in `snr ** -0.2`, like Karras's schedule with rho 5.
        """

        def get_position(sigma: float) -> float:
            return float((_to_snr(sigma, is_flow) + _SNR_OFFSET) ** -0.2)

        spacing = (get_position(sigmas[0]) - get_position(sigmas[-1])) / call_count
        segments = []
        for start, end in pairwise(sigmas):
            switches = sorted(sigma for sigma in switch_sigmas if end < sigma < start)[::-1]
            segment = [start]
            for first, last in pairwise([start, *switches, end]):
                ends = get_position(first), get_position(last)
                positions = np.linspace(*ends, math.ceil((ends[0] - ends[1]) / spacing) + 1)
                snrs = positions[1:-1] ** -5 - _SNR_OFFSET
                segment += [*(1 / (snrs + is_flow)).tolist(), last]
            segments.append(segment)
        return cls(segments, switch_sigmas, is_flow)

    @property
    def sigmas(self) -> list[float]:
        return [self.segments[0][0], *(sigma for part in self.segments for sigma in part[1:])]


def estimate_noise_injections(noises: Sequence[Tensor]) -> list[NoiseInjection]:
    """One injection per step, from each `x / σ` of a sampler's run on a model that predicts 0."""
    injections = []
    for before, after in pairwise(noises):
        retention = float((before * after).sum() / before.square().sum())
        if (after - retention * before).square().mean() < 1e-6:
            injections.append(_NO_INJECTION)
        else:
            retention = min(max(retention, 0.01), 0.9999)
            injections.append(NoiseInjection(retention, after - retention * before))
    return injections


def solve_reference(
    denoise: Callable[[Tensor, float], Tensor],
    x: Tensor,
    grid: ReferenceGrid,
    injections: Sequence[NoiseInjection] = (),
) -> Tensor:
    """The prediction at the last sigma of `grid`, by an Adams predictor-corrector method.

    Args:
        denoise: Maps a state and its sigma to the estimate of x0. Called once per sigma.
        x: The state at the first sigma.
        grid: The substeps.
        injections: The short run's, for its first steps. Later steps are deterministic.
    """
    generator = torch.Generator().manual_seed(0)
    padded = [*injections, *repeat(_NO_INJECTION, len(grid.segments) - len(injections))]
    substep_injections = (
        part
        for segment, injection in zip(grid.segments, padded, strict=True)
        for part in _split_injection(injection, segment, grid.is_flow, generator)
    )
    history: list[tuple[float, Tensor]] = []

    def evaluate(state: Tensor, sigma: float) -> None:
        """At a switch, evaluate the later side and restart the history."""
        if sigma in grid.switch_sigmas:
            history.clear()
            sigma *= 1 - _SWITCH_MARGIN
        history.append((_to_snr(sigma, grid.is_flow), denoise(sigma * state, sigma)))
        del history[:-4]

    state = x / grid.sigmas[0]
    evaluate(state, grid.sigmas[0])
    for step, (retention, injected) in zip(pairwise(grid.sigmas), substep_injections, strict=True):
        snr, snr_next = (_to_snr(sigma, grid.is_flow) for sigma in step)
        retained, gain = retention * state + injected, snr_next - retention * snr
        state = retained + gain * _average_prediction(history[-3:], snr, snr_next)
        evaluate(state, step[1])
        if len(history) > 1:
            state = retained + gain * _average_prediction(history, snr, snr_next)
    return history[-1][1]


def _to_snr(sigma: float, is_flow: bool) -> float:
    return 1 / sigma - is_flow


def _average_prediction(
    history: Sequence[tuple[float, Tensor]], snr: float, snr_next: float
) -> Tensor:
    """The mean over a substep of the polynomial in log SNR that interpolates `history`."""
    gauss_points = (snr + snr_next) / 2 + (snr_next - snr) / 12**0.5 * np.array([-1, 1])
    times, targets = (
        np.log((np.asarray(values) + _SNR_OFFSET) / (snr + _SNR_OFFSET))
        for values in ([point for point, _ in history], gauss_points)
    )
    weights = np.linalg.solve(np.vander(times).T, np.vander(targets, len(times)).mean(0))
    predictions = torch.stack([prediction for _, prediction in history], dim=-1)
    return predictions @ predictions.new_tensor(weights)


def _split_injection(
    injection: NoiseInjection, sigmas: Sequence[float], is_flow: bool, generator: torch.Generator
) -> Iterator[NoiseInjection]:
    """Sample a Brownian bridge: one injection per substep, which compose to `injection`."""
    if not isinstance(injection.injected, Tensor):
        yield from repeat(_NO_INJECTION, len(sigmas) - 1)
        return
    times = np.log([_to_snr(sigma, is_flow) + _SNR_OFFSET for sigma in sigmas])
    # The retention from each sigma to the end of the step. Its square is the Brownian clock.
    retentions = (injection.retention ** ((times[-1] - times) / (times[-1] - times[0]))).tolist()
    remainder = injection.injected
    for before, after in pairwise(retentions):
        variance, remaining_variance = after**2 - before**2, 1 - before**2
        fraction = variance / remaining_variance
        noise = torch.randn(remainder.shape, generator=generator).to(remainder)
        increment = fraction * remainder + math.sqrt(max(0, variance * (1 - fraction))) * noise
        remainder = remainder - increment
        yield NoiseInjection(before / after, increment / after)
