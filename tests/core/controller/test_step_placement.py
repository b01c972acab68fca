from itertools import pairwise

import torch
from hypothesis import given
from hypothesis import strategies as st

from dcw_core import Conditions
from dcw_core.controller.step_placement import MIN_STEP_COUNT, round_positions, select_steps

FLOW = Conditions(sigma_max=1.0, flow=True)


def select_indices(original_count, speedup, switches=(), shift=3.0, start=1.0, end=0.0):
    times = torch.linspace(start, end, original_count + 1)
    sigmas = (shift * times / (1 + (shift - 1) * times)).tolist()
    return select_steps(sigmas, FLOW, [1.0] * original_count, speedup, switches)


@given(st.integers(2, 200), st.integers(1, 10), st.floats(1, 12), st.floats(0, 0.8))
def test_select_steps_returns_both_ends_and_the_requested_count(
    original_count, speedup, shift, end
):
    indices = select_indices(original_count, speedup, shift=shift, end=end)
    assert (indices[0], indices[-1]) == (0, original_count)
    assert all(a < b for a, b in pairwise(indices))
    assert len(indices) - 1 == min(original_count, max(original_count // speedup, MIN_STEP_COUNT))


@given(st.integers(1, 39))
def test_select_steps_thins_each_side_of_a_switch_independently(switch):
    indices = select_indices(40, 2, [switch])
    counts = [min(count, max(count // 2, MIN_STEP_COUNT)) for count in (switch, 40 - switch)]
    assert (indices.index(switch), len(indices) - 1) == (counts[0], sum(counts))


def test_round_positions_returns_distinct_indices():
    positions = torch.tensor([[0, 0.2, 0.3, 9.7, 9.9, 10]])
    assert round_positions(positions, 10).tolist() == [[0, 1, 2, 8, 9, 10]]
