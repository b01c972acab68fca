import pytest

from dcw_core.calibration.search import search_two_stage


def test_search_finds_the_minimum_of_a_quadratic():
    minimum = search_two_stage(
        lambda low, high: (low - 0.083) ** 2 + (high + 0.004) ** 2, 0.05, 0.01, 30
    )
    assert minimum == (0.083, -0.004)


@pytest.mark.parametrize("max_trials", [5, 12, 24])
def test_search_respects_max_trials_and_optimises_both_bands(max_trials):
    points = []
    low, high = search_two_stage(
        lambda *point: points.append(point) or -sum(point), 0.05, 0.01, max_trials
    )
    assert len(points) == max_trials
    assert low > 0.05
    assert high > 0.01
