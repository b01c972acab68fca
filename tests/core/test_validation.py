import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dcw_core import Piecewise, Table

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=4
)


@given(name=st.sampled_from(["low", "high", "threshold", "end_percent"]), value=JSON_VALUES)
def test_field_is_accepted_only_as_a_number_within_its_range(name, value):
    minimum, maximum = (-10, 10) if name in ("low", "high") else (0, 1)
    if type(value) in (int, float) and minimum <= value <= maximum:
        assert getattr(Piecewise(**{name: value}), name) == value
    else:
        with pytest.raises(ValueError, match=rf"\A{name} must [^\n]+, not [^\n]+\.\Z"):
            Piecewise(**{name: value})


@pytest.mark.parametrize("value", [1, np.float32(1), np.float64(1), np.int64(1)])
def test_any_real_number_becomes_a_float(value):
    low = Piecewise(low=value).low
    assert (type(low), low) == (float, 1.0)


def test_table_from_lists_is_hashable_and_equals_one_from_tuples():
    from_lists = Table(times=[0.9, 0.5], lambdas=[[0.1, 0]], sampler_name="euler", loras=["a"])
    from_tuples = Table(times=(0.9, 0.5), lambdas=((0.1, 0.0),), sampler_name="euler", loras=("a",))
    assert len({from_lists, from_tuples}) == 1


def test_error_in_a_nested_field_gives_the_offending_value():
    with pytest.raises(ValueError, match=r"lambdas must be a finite number, not inf\."):
        Table(times=[0.9, 0.5], lambdas=[[0.1, math.inf]], sampler_name="euler")
