"""The benchmarks' solver, against closed forms."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.reference import (
    NoiseInjection,
    ReferenceGrid,
    estimate_noise_injections,
    solve_reference,
)

X = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(3), dtype=torch.float64)
INJECTED = torch.randn(X.shape, generator=torch.Generator().manual_seed(4), dtype=torch.float64)


@given(st.booleans(), st.floats(0.5, 1.0), st.floats(0.3, 3.0))
def test_solver_matches_the_closed_form_for_gaussian_data(is_flow, fraction, deviation):
    def get_variance(sigma):
        return ((1 - is_flow * sigma) * deviation) ** 2 + sigma**2

    def denoise(x, sigma):
        return x * (1 - is_flow * sigma) * deviation**2 / get_variance(sigma)

    start, end = fraction * (1 if is_flow else 15), 0.01
    grid = ReferenceGrid.from_sigmas([start, end], [], is_flow, 100)
    expected = denoise(X[0, 0] * math.sqrt(get_variance(end) / get_variance(start)), end)
    torch.testing.assert_close(solve_reference(denoise, X[0, 0], grid), expected, rtol=3e-4, atol=0)


@given(st.floats(0.2, 9.0))
def test_switch_is_integrated_exactly(switch_sigma):
    states = []

    def denoise(x, sigma):
        states.append(x)
        return torch.full_like(x, 1.0 if sigma >= switch_sigma else -2.0)

    grid = ReferenceGrid.from_sigmas([10.0, 0.1], [switch_sigma], False, 12)
    solve_reference(denoise, torch.zeros(1, dtype=torch.float64), grid)
    expected = 0.1 * ((1 / switch_sigma - 1 / 10) - 2 * (1 / 0.1 - 1 / switch_sigma))
    assert float(states[-1]) == pytest.approx(expected)


def test_substeps_keep_unit_noise_and_compose_to_the_injection():
    noises = []

    def predict_zero(x, sigma):
        noises.append(x / sigma)
        return torch.zeros_like(x)

    grid = ReferenceGrid.from_sigmas([8.0, 2.0], [], False, 9)
    solve_reference(predict_zero, 8 * X, grid, [NoiseInjection(0.6, 0.8 * INJECTED)])
    torch.testing.assert_close(noises[-1], 0.6 * X + 0.8 * INJECTED)
    assert [float(noise.std()) for noise in noises] == pytest.approx([1] * 10, abs=0.03)


def test_injections_are_recovered_from_the_states():
    mixed = 0.6 * X + 0.8 * INJECTED
    stochastic, deterministic = estimate_noise_injections([X, mixed, mixed])
    assert stochastic.retention == pytest.approx(0.6, abs=0.03)
    torch.testing.assert_close(stochastic.retention * X + stochastic.injected, mixed)
    assert deterministic == (1.0, 0.0)
