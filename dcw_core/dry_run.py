"""Classifies a sampling loop, by running it with a small probe in place of the model."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from .conditions import Conditions
from .correction import Corrector

# (state, σ) to the clean prediction.
Denoise = Callable[[Tensor, float], Tensor]
MAX_STEPS = 1000

# The probe's channels: a constant image, one impulse per prediction, and zeros that show noise.
_CONSTANT, _IMPULSES, _ZEROS = range(3)
_PROBE_SHAPE = (1, 4, 4, 4)
_IMPULSE_COUNT = 8
# The probe's values are this large, so that injected noise is below their fp32 precision.
_AMPLITUDE = 2.0**30
_TOLERANCE = 2e-3


class RehearsalError(ValueError):
    """This run must be skipped, usually because of its dry run. The message is the reason."""


class Sampler(NamedTuple):
    """A sampling loop.

    Attributes:
        run: `run(denoise, x, sigmas, corrector)` samples, calls the corrector's `begin` and `end`
            at each step, continues from the result of `end`, and returns the last state. In a dry
            run, `x` is a small tensor on the CPU.
        key: Samplers with equal keys behave alike, and share their dry runs. None shares nothing.
    """

    run: Callable[[Denoise, Tensor, Sequence[float], Corrector], Tensor]
    key: Hashable = None


class SamplerProfile(NamedTuple):
    """What a dry run showed.

    Attributes:
        noise_retention: The fraction of the state's noise that each step keeps.
        prediction_weights: [step, 4], each step's weights on its own prediction and on the three
            before. None for a deterministic sampler.
        unsupported_reason: Why the sampler's steps cannot be replaced by the controller's.
        is_ancestral: Whether it injects noise about as fast as it removes it.
    """

    noise_retention: list[float]
    prediction_weights: Tensor | None
    unsupported_reason: str | None
    is_ancestral: bool = False


def profile_sampler(
    sampler: Sampler, sigmas: Sequence[float], conditions: Conditions
) -> SamplerProfile:
    """Dry-run `sampler` over `sigmas`. Raise a RehearsalError if it does not step along them."""
    if len(sigmas) > MAX_STEPS + 1:
        raise RehearsalError(f"it has more than {MAX_STEPS} steps")
    if not conditions.is_decreasing(sigmas):
        raise RehearsalError("it needs two steps or more, and sigmas that decrease at every step")
    entry = [] if sampler.key is None else _get_cache_entry(sampler.key, conditions.flow, *sigmas)
    if not entry:
        entry.append(_run_probe(sampler, sigmas, conditions))
    return entry[0]


@lru_cache(maxsize=64)
def _get_cache_entry(*key: Hashable) -> list[SamplerProfile]:
    """The sampler itself is no cache key, because it would keep the model alive."""
    return []


def _run_probe(sampler: Sampler, sigmas: Sequence[float], conditions: Conditions) -> SamplerProfile:
    probe, start = _Probe(), torch.zeros(_PROBE_SHAPE)
    start[:, _CONSTANT] = _AMPLITUDE * conditions.get_signal_scale(sigmas[0])
    sampler.run(probe.denoise, _reset_impulses(start), sigmas, probe)
    if [sigma for sigma, _ in probe.step_ends] != list(sigmas[1:]):
        raise RehearsalError("the sampler chooses its own steps")
    states = torch.stack([state[0].flatten(1) for _, state in probe.step_ends]).float() / _AMPLITUDE
    if not states.isfinite().all():
        raise RehearsalError("the sampler gives NaN in a dry run")

    signal_scales = torch.tensor([conditions.get_signal_scale(sigma) for sigma in sigmas[1:]])
    preserves_signal = (states[:, _CONSTANT, 0] - signal_scales).abs().max() < _TOLERANCE
    reason = (
        None if preserves_signal else "the sampler's steps do not follow this model's noise levels"
    )
    # A multi-stage step can beat the controller's, and its calls advance a guidance patch's state.
    if len(probe.call_sigmas) >= 1.5 * len(states):
        reason = "the sampler calls the model several times a step"
    if not states[:, _ZEROS].any():
        return SamplerProfile([1.0] * len(states), None, reason)

    state_factor = states[:, _IMPULSES, _IMPULSE_COUNT].tolist()
    retention = [
        min(max(factor * sigma / sigma_next, 0.0), 1.0) if sigma_next else 1.0
        for factor, (sigma, sigma_next) in zip(state_factor, pairwise(sigmas), strict=True)
    ]
    if fmean(retention[:-1]) < 0.04:
        raise RehearsalError("the sampler starts each step from new noise")
    lags = (torch.arange(len(states))[:, None] - torch.arange(_IMPULSE_COUNT)) % _IMPULSE_COUNT
    weights = states[:, _IMPULSES].gather(1, lags)
    if len(probe.call_sigmas) != len(states):
        reason = "the sampler adds noise between the model calls of one step"
    elif any(a > b * (1 + _TOLERANCE) for a, b in zip(probe.call_sigmas, sigmas, strict=False)):
        reason = "the sampler adds noise before its model calls"
    elif weights[:, 4:].abs().max() > 1e-6:
        reason = "the sampler adds noise to a state that it does not expose"
    ratios = pairwise(map(conditions.get_noise_ratio, sigmas[:-1]))
    is_ancestral = fmean(retention[:-1]) < fmean(after / before for before, after in ratios) ** 0.5
    return SamplerProfile(retention, weights[:, :4], reason, is_ancestral)


class _Probe(Corrector):
    """Measures each step's impulse response to its initial state and to each prediction."""

    def __init__(self) -> None:
        super().__init__()
        self.call_sigmas: list[float] = []
        self.step_ends: list[tuple[float, Tensor]] = []

    def denoise(self, x: Tensor, sigma: float) -> Tensor:
        if len(self.call_sigmas) > 20 * (len(self.step_ends) + 1):
            raise RehearsalError("the sampler chooses its own steps")
        denoised = torch.zeros(_PROBE_SHAPE)
        denoised[:, _CONSTANT] = _AMPLITUDE
        denoised[0, _IMPULSES].view(-1)[len(self.call_sigmas) % _IMPULSE_COUNT] = _AMPLITUDE
        self.call_sigmas.append(sigma)
        return denoised

    def end(self, x: Tensor, sigma_next: float, mask: Tensor | None = None) -> Tensor:
        self.step_ends.append((sigma_next, x.clone()))
        return _reset_impulses(x.clone())


def _reset_impulses(state: Tensor) -> Tensor:
    state[0, _IMPULSES].zero_().view(-1)[_IMPULSE_COUNT] = _AMPLITUDE
    return state


def _sample_euler(
    denoise: Denoise, x: Tensor, sigmas: Sequence[float], corrector: Corrector
) -> Tensor:
    for sigma, sigma_next in pairwise(sigmas):
        denoised = denoise(x, sigma)
        corrector.begin(denoised, sigma, x)
        x = corrector.end(torch.lerp(denoised, x, sigma_next / sigma), sigma_next)
    return x


EULER = Sampler(_sample_euler, "euler")
