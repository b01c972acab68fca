import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dcw_core import Conditions, Constant, Piecewise, Variance
from dcw_core.dry_run import EULER


def create_conditions(**options):
    """A model whose σ falls from 10 to 0 in a straight line."""
    defaults = {"sigma_max": 10.0, "percent_to_sigma": lambda percent: 10 * (1 - percent)}
    return Conditions(**defaults | options)


def get_weights(schedule, sigma, sigma_next, **options):
    """The step's λ and its factor on the prediction, for the forms that need no dry run."""
    weights = schedule.get_weight_function([], create_conditions(**options), EULER)(
        sigma, sigma_next
    )
    return weights and (tuple(*weights.terms), weights.denoised_scale)


def test_edm_form_scales_the_weights_by_sigma():
    bands, scale = get_weights(Variance(form="edm", low=0.05, high=0.01, levels=2), 4.0, 2.0)
    assert (bands, scale) == (pytest.approx((0.006, 0.006, 0.02)), 1)


def test_ddpm_form_is_equivalent_for_eps_and_flow():
    schedule = Variance(form="ddpm", low=1.0, high=1.0)
    deviation = 0.75 * math.sqrt(1 - 0.75**2 / 3**2) / 1.25
    bands = pytest.approx((1 - deviation, deviation))
    assert get_weights(schedule, 3.0, 0.75) == (bands, pytest.approx(1.25))
    assert get_weights(schedule, 3 / 4, 3 / 7, flow=True) == (bands, pytest.approx(1.25 * 4 / 7))


@pytest.mark.parametrize(
    ("threshold", "sigma", "bands"),
    [(0.5, 6, (0, 2)), (0.5, 5, (0, 2)), (0.5, 4.9, (3, 0)), (0, 10, (3, 0)), (1, 0.1, (0, 2))],
)
def test_piecewise_matches_eq42_and_eq43(threshold, sigma, bands):
    assert (
        get_weights(Piecewise(form="literal", low=2, high=3, threshold=threshold), sigma, 0.01)[0]
        == bands
    )


def test_percent_range_is_inclusive():
    schedule = Constant(form="literal", start_percent=0.25, end_percent=0.5)
    assert [sigma for sigma in (8, 7.5, 6, 5, 4) if get_weights(schedule, sigma, 1)] == [7.5, 6, 5]


def test_percent_range_includes_a_step_that_starts_at_its_boundary():
    steps = list(pairwise(torch.linspace(10, 0, 11).mul(0.1).tolist()))
    flow = {"flow": True, "percent_to_sigma": lambda percent: 1 - percent}
    for tenth in range(1, 9):
        schedule = Constant(form="literal", start_percent=tenth / 10, end_percent=tenth / 10)
        assert [i for i, step in enumerate(steps) if get_weights(schedule, *step, **flow)] == [
            tenth
        ]


forms = st.sampled_from(
    [kind(form=form) for kind in (Variance, Piecewise, Constant) for form in kind.forms]
)
times = st.floats(1e-6, 0.999, width=64)


def get_run_weights(schedule, flow, time, time_next):
    scale = 1 if flow else 5000
    conditions = create_conditions(flow=flow, sigma_max=scale)
    weight_function = schedule.get_weight_function([scale, 0.9, 0.5, 0], conditions, EULER)
    return weight_function(time * scale, time_next * scale)


@given(forms, st.booleans(), st.one_of(times, st.just(1.0)), times)
def test_weights_are_bounded_for_a_decreasing_step_to_positive_sigma(schedule, flow, time, ratio):
    (lambdas,), factor = get_run_weights(schedule, flow, time, time * ratio)
    assert [abs(value) <= 0.3 for value in lambdas] == [True, True]
    assert math.isfinite(factor)


@given(forms, st.booleans(), times, st.sampled_from([0, 1, 1.001]))
def test_weights_are_none_for_a_final_or_non_decreasing_step(schedule, flow, time, ratio):
    assert get_run_weights(schedule, flow, time, time * ratio) is None


@pytest.mark.parametrize("schedule", [Variance(), Piecewise(), Constant()])
def test_adaptive_weights_decrease_with_the_step_count(schedule):
    def sum_weights(steps):
        sigmas = [10 * 0.002 ** (i / steps) for i in range(steps + 1)]
        weight_function = schedule.get_weight_function(sigmas, create_conditions(), EULER)
        return sum(
            abs(value) for step in pairwise(sigmas) for value in weight_function(*step).terms[0]
        )

    assert 0 < sum_weights(80) < 0.7 * sum_weights(40) < 0.5 * sum_weights(20)
