import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dcw_core import split_bands
from dcw_core.controller.step_features import compute_step_features
from dcw_core.controller.terms import (
    build_pyramid,
    get_band_features,
    sum_weighted_bands,
    update_differences,
)

LAYOUTS = pytest.mark.parametrize(("block", "dims"), [((2, 2), (-2, -1)), ((1, 2), (-1,))])


def draw_noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@LAYOUTS
def test_weighted_sum_is_the_sum_of_haar_projections(block, dims):
    terms, weights = draw_noise(2, 5, 3, 8, 16), draw_noise(2, 4, 5)
    bands = torch.stack(split_bands(terms, 3, dims=dims), 1)
    expected = torch.einsum("bnt,bntphw->bphw", weights, bands)
    result = sum_weighted_bands(build_pyramid(terms, block, 3), weights, block)
    torch.testing.assert_close(result, expected)


@LAYOUTS
def test_first_features_are_cosines_of_neighbouring_terms_in_each_band(block, dims):
    terms = draw_noise(2, 5, 3, 8, 16).cumsum(1)
    bands = torch.stack([*split_bands(terms, 3, dims=dims), terms], 1).flatten(3)
    expected = torch.cosine_similarity(bands[:, :, :-1], bands[:, :, 1:], dim=3)
    features = get_band_features(build_pyramid(terms, block, 3))
    torch.testing.assert_close(features[..., :4], expected, atol=2e-3, rtol=0)


@given(st.lists(st.floats(0.2, 0.24), min_size=4, max_size=4))
def test_unit_weights_extrapolate_a_cubic_exactly(lengths):
    angles = torch.tensor([[1.4, *(-length for length in lengths)]], dtype=torch.float64).cumsum(1)
    steps, differences = compute_step_features(angles, torch.ones(1, 4)), []
    for index in range(4):
        prediction = angles[0, index].view(1, 1, 1, 1) ** 3
        differences = update_differences(prediction, differences, steps.history_scales[index])
    weights = [1, *steps.term_scales[3, 0, 1:4]]
    result = sum(weight * term for weight, term in zip(weights, differences, strict=True))
    signal_to_noise = torch.linspace(*(1 / angles[0, 3:].tan()), 10001)
    assert float(result) == pytest.approx(float((1 / signal_to_noise).atan().pow(3).mean()), 2e-3)
