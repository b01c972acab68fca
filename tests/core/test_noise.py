"""The worked examples of the noise-schedule exercises, and the conversions' round trips."""

import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from dcw_core import noise_levels, noise_schedules


def test_alpha_bar_is_the_cumulative_product():
    assert noise_levels.alpha_bars_from_betas([0.01, 0.02, 0.03])[-1] == approx(0.941094)


def test_linear_curve_matches_the_worked_example():
    curve = noise_schedules.compute_linear_log_snrs(0.1, 0.4, 4)
    alpha_bars = [noise_levels.alpha_bar_from_log_snr(value) for value in curve]
    assert noise_levels.betas_from_alpha_bars(alpha_bars) == approx([0.1, 0.2, 0.3, 0.4])
    assert alpha_bars[-1] == approx(0.3024)
    assert noise_levels.snr_from_alpha_bar(0.3024) == approx(0.433486, abs=1e-6)
    assert curve[-1] == approx(-0.835895, abs=1e-6)  # The exercise prints -0.835773.


def test_log_snr_and_cosine_curve_match_known_values():
    assert noise_levels.log_snr_from_alpha_bar(0.03) == approx(-3.47610, abs=1e-5)
    assert noise_levels.log_snr_from_alpha_bar(0.5) == 0
    assert noise_levels.alpha_bar_from_log_snr(
        noise_schedules.compute_cosine_log_snrs(0, 1000)[499]
    ) == approx(0.5)


def test_log_snr_line_matches_the_worked_example():
    line = noise_schedules.resample_log_snrs(
        noise_schedules.compute_log_snr_line(2, -2), 5, -99, 99
    )[::-1]
    alpha_bars = [noise_levels.alpha_bar_from_log_snr(value) for value in line]
    assert alpha_bars == approx([0.880797, 0.731059, 0.5, 0.268941, 0.119203], abs=1e-6)
    assert noise_levels.betas_from_alpha_bars(alpha_bars)[2] == approx(0.316060, abs=1e-6)


def test_log_snr_conversions_match_known_endpoints():
    assert noise_levels.log_snr_from_alpha_bar(0.999) == approx(6.90675, abs=1e-5)
    ends = [noise_levels.alpha_bar_from_log_snr(value) for value in (7, 6, -6)]
    assert ends == approx([0.999089, 0.997527, 0.00247262], abs=1e-6)


def test_conversions_handle_zero_and_infinite_snr():
    assert noise_levels.log_snr_from_alpha_bar(1) == math.inf
    assert noise_levels.log_snr_from_alpha_bar(0) == -math.inf
    assert noise_levels.flow_from_sigma(noise_levels.sigma_from_flow(1)) == 1
    assert noise_levels.get_posterior_std(math.inf, 0.75) == approx(0.6)


@given(st.floats(1e-3, 1e4))
def test_sigma_conversions_round_trip(sigma):
    assert noise_levels.sigma_from_alpha_bar(noise_levels.alpha_bar_from_sigma(sigma)) == approx(
        sigma
    )
    assert noise_levels.sigma_from_log_snr(noise_levels.log_snr_from_sigma(sigma)) == approx(sigma)
    assert noise_levels.sigma_from_flow(noise_levels.flow_from_sigma(sigma)) == approx(sigma)


@given(st.floats(1e-5, 0.01), st.floats(0.01, 0.999), st.integers(2, 3000), st.integers(2, 60))
def test_selected_log_snrs_increase_strictly_within_the_range(
    beta_start, beta_end, timesteps, steps
):
    for curve in (
        noise_schedules.compute_linear_log_snrs(beta_start, beta_end, timesteps),
        noise_schedules.compute_cosine_log_snrs(beta_start, timesteps),
    ):
        selected = noise_schedules.resample_log_snrs(curve, steps, -5.4, 7.1)
        assert len(selected) == steps
        assert all(-5.4001 <= a < b <= 7.1001 for a, b in pairwise(selected))


@pytest.mark.parametrize("timesteps", [100, 4000])
def test_linear_curve_final_log_snr_is_independent_of_the_timestep_count(timesteps):
    expected = noise_schedules.compute_linear_log_snrs(0.0001, 0.02, 1000)[-1]
    assert noise_schedules.compute_linear_log_snrs(0.0001, 0.02, timesteps)[-1] == approx(
        expected, rel=0.1
    )
