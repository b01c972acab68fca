import pytest
from hypothesis import given
from hypothesis import strategies as st

from devtools.comfyui import import_package_module

parse_strengths = import_package_module("nodes.definitions.strength_list").parse_strengths


@pytest.mark.parametrize(
    ("text", "strengths"),
    [
        ("0,0.5,1,", [0, 0.5, 1]),
        ("0,1,2", [0, 1, 2]),
        ("0.5,1,2", [0, 0.5, 1, 2]),
        ("0, 1", [0, 1]),
        ("[.5, +1, 1.0, 1e0]", [0, 0.5, 1]),
        ("\ufeff−1\xa0-0；１．５，2", [-1, 0, 1.5, 2]),
    ],
)
def test_typed_strengths_are_parsed(text, strengths):
    assert parse_strengths(text) == strengths


@given(
    st.lists(st.integers(1, 400).map(lambda n: n / 100), min_size=1, max_size=15, unique=True),
    st.sampled_from([",", ", ", " ", ";", " ; ", "\n", "\r\n", ",\n", "\t"]),
    st.booleans(),
)
def test_any_separator_is_accepted(values, separator, trailing):
    text = separator.join(map(str, values)) + separator * trailing
    assert parse_strengths(text) == [0, *values]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *(
            (text, "decimal point")
            for text in ("0,5", "0; 0,5; 1", "0,5,1", "1,5 2", "0.5 1,5", "0,1,5", "0.5,1,5")
        ),
        ("0, one", "'one', which is not a number"),
        ("nan", "not a number"),
        ("1e999", "finite"),
        ("50", "less than or equal to 10, not 50"),
        (" ,; ", "is empty"),
        (" ".join(str(n / 10) for n in range(1, 17)), "limit is 16"),
    ],
)
def test_invalid_strengths_are_rejected(text, message):
    with pytest.raises(ValueError, match=message):
        parse_strengths(text)
