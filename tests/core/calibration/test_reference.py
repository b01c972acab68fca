import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dcw_core import Conditions
from dcw_core.calibration import reference

EPS = Conditions(sigma_max=14.6, sigma_min=0.03)
FLOW = Conditions(sigma_max=1.0, flow=True)
STDS = torch.tensor([0.2, 1.0, 5.0])


def get_std(conditions, sigma, stds=STDS):
    return ((conditions.get_signal_scale(sigma) * stds) ** 2 + sigma**2).sqrt()


def create_denoiser(conditions, stds=STDS):
    return lambda x, sigma: (
        x * conditions.get_signal_scale(sigma) * (stds / get_std(conditions, sigma, stds)) ** 2
    )


@given(
    st.lists(st.integers(1, 1000), min_size=2, max_size=12, unique=True),
    st.booleans(),
    st.booleans(),
    st.integers(30, 90),
)
def test_substeps_are_contiguous_decreasing_and_match_the_call_count(
    ticks, flow, to_zero, call_count
):
    conditions = FLOW if flow else EPS
    sigmas = [tick / 1000 * conditions.sigma_max for tick in sorted(ticks, reverse=True)]
    sigmas += [0.0] * to_zero
    substep_sigmas = reference.get_substep_sigmas(sigmas, conditions, call_count)
    assert [(step[0], step[-1]) for step in substep_sigmas] == list(pairwise(sigmas))
    assert all(a > b for step in substep_sigmas for a, b in pairwise(step))
    assert sum(len(step) - 1 for step in substep_sigmas) == call_count


@pytest.mark.parametrize(
    ("conditions", "sigmas"), [(EPS, [14.6, 3.0, 0.5, 0.1]), (FLOW, [1.0, 0.9, 0.5, 0.1])]
)
def test_solver_converges_at_fourth_order_on_a_gaussian(conditions, sigmas):
    def get_error(call_count):
        substep_sigmas = reference.get_substep_sigmas(sigmas, conditions, call_count)
        start = get_std(conditions, sigmas[0])
        states = reference.solve_reference(
            create_denoiser(conditions), start, substep_sigmas, conditions, {}
        )
        pairs = zip(states, sigmas[1:], strict=True)
        errors = torch.stack([x / get_std(conditions, sigma) - 1 for x, sigma in pairs])
        return float(errors.abs().max())

    error = get_error(60)
    assert error < 1e-3
    assert error < get_error(30) / 10


def test_solver_applies_injected_noise_and_preserves_the_variance():
    start, injected = torch.randn(2, 100_000, generator=torch.Generator().manual_seed(0))
    noise_injections = {0.5: reference.NoiseInjection(0.25, injected * math.sqrt(1 - 0.25**2))}
    substep_sigmas = reference.get_substep_sigmas([2.0, 0.5], EPS, 30)
    (zero_run,) = reference.solve_reference(
        lambda x, _: 0 * x, 2 * start, substep_sigmas, EPS, noise_injections
    )
    torch.testing.assert_close(
        zero_run / 0.5, 0.25 * start + noise_injections[0.5].injected, atol=1e-4, rtol=0
    )
    (x,) = reference.solve_reference(
        create_denoiser(EPS, torch.ones(1)), 5**0.5 * start, substep_sigmas, EPS, noise_injections
    )
    assert float(x.std()) == pytest.approx(1.25**0.5, rel=0.01)


@pytest.mark.parametrize("conditions", [EPS, FLOW])
@given(sigmas=st.lists(st.integers(0, 100), min_size=2, max_size=2, unique=True))
def test_add_noise_gives_the_marginal_distribution(conditions, sigmas):
    low, high = (sigma / 100 for sigma in sorted(sigmas))
    initial_noise, noise = torch.randn(2, 20_000, generator=torch.Generator().manual_seed(0))
    x = conditions.get_signal_scale(low) + low * initial_noise
    noised = reference.add_noise(x, low, high, noise, conditions)
    expected = conditions.get_signal_scale(high), high
    assert (float(noised.mean()), float(noised.std())) == pytest.approx(expected, abs=0.03)
