import weakref
from functools import partial

import pytest
import pywt
import torch
from hypothesis import given
from hypothesis import strategies as st

from dcw_core import correct, split_bands
from dcw_core.correction import FixedWeightCorrector, Weights, add_bands
from dcw_core.wavelets.filters import WAVELETS

pytestmark = pytest.mark.filterwarnings("ignore:Level value")

HIGH = [0.3, -0.2, 0.15, 0.4]
LOW = 0.5
# fp32 rounding of values near 4, over a few dozen taps. Half precision adds one more rounding.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2, torch.float64: 1e-9}


def draw_pair(shape, dtype=torch.float32, seed=0):
    both = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed))
    return both.to(dtype).unbind()


def correct_with_pywavelets(x, denoised, low, high, wavelet, dims):
    """Eq. 18-19 as printed: two transforms, a correction per subband, one inverse."""
    state, clean = (
        pywt.wavedecn(t.double().numpy(), wavelet, "symmetric", len(high), axes=dims)
        for t in (x, denoised)
    )
    bands = [state[0] + low * (state[0] - clean[0])]
    for value, state_bands, clean_bands in zip(high[::-1], state[1:], clean[1:], strict=True):
        bands.append(
            {
                key: state_bands[key] + value * (state_bands[key] - clean_bands[key])
                for key in state_bands
            }
        )
    reconstructed = pywt.waverecn(bands, wavelet, "symmetric", axes=dims)
    return torch.from_numpy(reconstructed[tuple(slice(size) for size in x.shape)])


def assert_matches_pywavelets(x, denoised, low, high, wavelet, dims):
    before = x.clone(), denoised.clone()
    result = correct(x, denoised, low, high, wavelet=wavelet, dims=dims)
    assert (result.shape, result.dtype) == (x.shape, x.dtype)
    expected = correct_with_pywavelets(x, denoised, low, high, wavelet, dims)
    assert (result.double() - expected).abs().max() < TOLERANCE[x.dtype]
    assert torch.equal(x, before[0])
    assert torch.equal(denoised, before[1])


@pytest.mark.parametrize("wavelet", WAVELETS)
def test_every_wavelet_equals_pywavelets(wavelet):
    assert_matches_pywavelets(*draw_pair((2, 13, 150)), LOW, HIGH[:2], wavelet, (-2, -1))


def test_wavelet_list_is_pywavelets_without_dmey():
    assert set(WAVELETS) == set(pywt.wavelist(kind="discrete")) - {"dmey"}


@pytest.mark.parametrize("wavelet", ["haar", "db4", "bior2.2"])
@pytest.mark.parametrize("levels", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", list(TOLERANCE))
@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((2, 3, 16, 32), (-2, -1)),
        ((1, 2, 17, 23), (-2, -1)),
        ((1, 2, 3, 9, 10), (-2, -1)),
        ((2, 1, 7), (-2, -1)),
        ((2, 6, 1), (-2, -1)),
        ((1, 1), (0, 1)),
        ((3, 2500), (-1,)),
        ((901,), (0,)),
        ((9, 3, 12, 2), (2, 0)),
        ((2, 130, 4), (1,)),
        ((99, 101), (-2, -1)),
        ((5, 40, 3, 2), (0, 1)),
    ],
)
def test_correct_equals_pywavelets_for_each_shape_level_and_dtype(
    wavelet, levels, dtype, shape, dims
):
    assert_matches_pywavelets(*draw_pair(shape, dtype), LOW, HIGH[:levels], wavelet, dims)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.transpose(-1, -2),
        lambda t: t[..., ::2, 1::3],
        lambda t: t[:1].expand(3, -1, -1, -1),
        lambda t: t.contiguous(memory_format=torch.channels_last),
        lambda t: t.flatten()[1:37].view(6, 6),
        lambda t: t[:, :1, :1].transpose(1, 2),
        lambda t: t.flatten()[:6].view(6, 1).T,
    ],
)
@pytest.mark.parametrize("wavelet", ["haar", "sym4"])
def test_correct_supports_non_contiguous_tensors(view, wavelet):
    x, denoised = map(view, draw_pair((2, 3, 12, 18)))
    for dims in ((-2, -1), (-1,)):
        assert_matches_pywavelets(x, denoised, LOW, HIGH[:1], wavelet, dims)
        # Here the view itself reaches the kernels, and not a difference made from it.
        expected = correct_with_pywavelets(x, torch.zeros_like(x), LOW, HIGH[:1], wavelet, dims)
        result = add_bands(x, [x], [[HIGH[0], LOW]], wavelet=wavelet, dims=dims)
        assert (result - expected).abs().max() < TOLERANCE[x.dtype]


shapes = st.lists(st.integers(1, 20), min_size=2, max_size=4)
lambdas = st.one_of(st.floats(-2, 2), st.sampled_from([0.0, -1.0, -0.5]))
wavelets = st.sampled_from(["haar", "db2", "sym5", "coif1", "bior4.4"])
levels = st.integers(1, 4)


@given(shapes, st.randoms(), levels, wavelets)
def test_add_bands_is_independent_of_the_memory_layout(shape, random, levels, wavelet):
    order = random.sample(range(len(shape)), len(shape))
    x, other = (tensor.permute(order) for tensor in draw_pair(shape))
    add = partial(add_bands, weights=[[*HIGH[:levels], LOW]] * 2, wavelet=wavelet)
    for terms in ([x], [other, x]):
        expected = add(x.contiguous(), [tensor.contiguous() for tensor in terms])
        torch.testing.assert_close(add(x, terms), expected)


@given(shapes, lambdas, st.lists(lambdas, min_size=1, max_size=4), wavelets)
def test_correct_equals_pywavelets_for_random_lambdas(shape, low, high, wavelet):
    assert_matches_pywavelets(*draw_pair(shape, torch.float64), low, high, wavelet, (-2, -1))


@given(shapes, lambdas, lambdas, wavelets, levels)
def test_correct_is_linear(shape, a, b, wavelet, levels):
    (x, d), (y, e) = draw_pair(shape), draw_pair(shape, seed=1)

    def correct_state(state, clean):
        return correct(state, clean, LOW, HIGH[:levels], wavelet=wavelet)

    mixed = correct_state(a * x + b * y, a * d + b * e)
    torch.testing.assert_close(
        mixed, a * correct_state(x, d) + b * correct_state(y, e), atol=5e-5, rtol=0
    )


@given(shapes, lambdas, wavelets, levels)
def test_equal_lambdas_reduce_to_eq17(shape, value, wavelet, levels):
    x, denoised = draw_pair(shape)
    result = correct(x, denoised, value, [value] * levels, wavelet=wavelet)
    torch.testing.assert_close(result, x + value * (x - denoised), atol=1e-5, rtol=0)


@given(shapes, lambdas, wavelets, levels)
def test_constant_stays_in_the_low_band(shape, low, wavelet, levels):
    x, _ = draw_pair(shape)
    result = correct(x, x - 1, low, HIGH[:levels], wavelet=wavelet)
    torch.testing.assert_close(result, x + low, atol=2e-5, rtol=0)


@given(shapes, wavelets, levels)
def test_split_bands_is_consistent_with_correct(shape, wavelet, levels):
    x, denoised = draw_pair(shape)
    bands = split_bands(x - denoised, levels, wavelet=wavelet)
    weighted = sum(v * band for v, band in zip([*HIGH[:levels], LOW], bands, strict=True))
    result = correct(x, denoised, LOW, HIGH[:levels], wavelet=wavelet)
    torch.testing.assert_close(result, x + weighted, atol=2e-5, rtol=0)


def test_correct_handles_zero_lambdas_and_an_empty_batch():
    x, denoised = draw_pair((2, 4, 4))
    result = correct(x, denoised, 0, 0)
    assert torch.equal(result, x)
    assert result.data_ptr() != x.data_ptr()
    assert correct(x[:0], denoised[:0], LOW, 0.1).shape == (0, 4, 4)


def test_correct_accepts_a_prediction_with_gradients_or_another_dtype():
    x, denoised = draw_pair((2, 4, 4))
    denoised = denoised.half()
    expected = correct(x, denoised.float(), LOW, 0.1)
    assert torch.equal(correct(x, denoised.requires_grad_(), LOW, 0.1), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"low": float("nan")}, "low must be a finite"),
        ({"high": [0.1, float("inf")]}, "high must be a finite"),
        ({"high": []}, "high must hold 1 to 4"),
        ({"high": [0.1] * 5}, "high must hold 1 to 4"),
        ({"low": "0.1"}, "low must be a valid number"),
        ({"wavelet": "dmey"}, "wavelet 'dmey'"),
        ({"dims": (1, -2)}, "dims must be"),
        ({"dims": (0, 1, 2)}, "dims must be"),
        ({"dims": ()}, "dims must be"),
        ({"dims": (3,)}, "dims must be"),
        ({"denoised": torch.zeros(4, 4)}, "denoised has shape"),
        ({"x": torch.zeros(2, 4, 4, dtype=torch.int64)}, "x must be a floating"),
    ],
)
def test_correct_rejects_invalid_arguments(change, message):
    x, denoised = draw_pair((2, 4, 4))
    with pytest.raises((ValueError, TypeError), match=message):
        correct(**{"x": x, "denoised": denoised, "low": 0.1, "high": 0.1, **change})


@pytest.mark.parametrize("levels", [0, 5, 1.0])
def test_split_bands_rejects_invalid_levels(levels):
    with pytest.raises((ValueError, TypeError), match="levels must be"):
        split_bands(torch.zeros(4, 4), levels)


ENTRY_POINTS = [
    lambda x, **dims: correct(x, x, LOW, 0.1, **dims),
    lambda x, **dims: split_bands(x, 1, **dims)[0],
    lambda x, **dims: add_bands(x, [x], [[0.1, LOW]], **dims),
]


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize(
    "shape", [(1, 4096, 64), (4, 256, 64), (3, 4050, 64), (1, 256, 128), (16, 1024, 128)]
)
def test_packed_flux_latents_are_rejected_unless_dims_are_given(entry, shape):
    with pytest.raises(ValueError, match="Unpack it"):
        entry(torch.zeros(shape))
    assert entry(torch.zeros(shape), dims=(-2, -1)).shape == shape


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize(
    "shape",
    [(3, 64, 64), (4, 128, 128), (1, 128, 64), (4, 192, 64), (16, 256, 128), (1, 4, 512, 64)],
)
def test_image_latents_are_not_detected_as_packed(entry, shape):
    assert entry(torch.zeros(shape)).shape == shape


def sum_with_pywavelets(x, differences, rows, wavelet="haar"):
    total = x.double()
    for difference, (*high, low) in zip(differences, rows, strict=False):
        zero = torch.zeros_like(difference)
        total = total + correct_with_pywavelets(zero, -difference, low, high, wavelet, (-2, -1))
    return total


rows = st.lists(st.lists(lambdas, min_size=2, max_size=5), max_size=3)


@given(shapes, st.integers(0, 3), rows, wavelets)
def test_add_bands_equals_pywavelets_and_does_not_mutate_its_inputs(shape, count, rows, wavelet):
    def draw_inputs():
        return [draw_pair(shape, torch.float64, seed)[0] for seed in range(count + 1)]

    x, *differences = draw_inputs()
    result = add_bands(x, differences, rows, wavelet=wavelet)
    torch.testing.assert_close(result, sum_with_pywavelets(x, differences, rows, wavelet))
    result.zero_()
    assert all(map(torch.equal, [x, *differences], draw_inputs()))


TERMS = [[0.1, 0.2, -0.1, 0.3], [0.5, 0.4, 0.7, 0.6], [-0.2, -0.3, 0.1, -0.4]]


def get_constant_weights(sigma, sigma_next):
    return Weights(TERMS, 0.75)


def run_steps(corrector, steps, shape=(2, 9, 12), dtype=torch.float32):
    """Each step's state, prediction and result."""
    for seed, (sigma, sigma_next) in enumerate(steps):
        x, denoised = draw_pair(shape, dtype, seed)
        corrector.begin(denoised, sigma)
        yield x, denoised, corrector.end(x, sigma_next)


@pytest.mark.parametrize("dtype", list(TOLERANCE))
@pytest.mark.parametrize(
    ("history", "steps", "terms"),
    [
        (True, [(5, 4), (4, 3), (3, 2), (2, 1), (1, 0)], [1, 2, 3, 3, 3]),
        (False, [(5, 4), (4, 3), (3, 2)], [1, 1, 1]),
        (True, [(5, 4), (4, 3), (3, 3), (3, 2), (2, 1)], [1, 2, 0, 1, 2]),
        (True, [(5, 4), (4, 6), (6, 2), (2, 1)], [1, 0, 1, 2]),
        (True, [(5, 4), (4, 1), (4.5, 2), (2, 1)], [1, 2, 1, 2]),
        (True, [(5, 4), (4, 6), (3, 2)], [1, 0, 1]),
    ],
)
def test_corrector_matches_the_equation_and_resets_history_on_non_decreasing_sigma(
    history, steps, terms, dtype
):
    corrector = FixedWeightCorrector(get_constant_weights, sigmas=steps[-1], has_history=history)
    run, predictions = run_steps(corrector, steps, dtype=dtype), []
    start = None
    for (x, denoised, result), count, (_, sigma_next) in zip(run, terms, steps, strict=True):
        state, start = x if sigma_next else start, result
        predictions.insert(0, denoised.double())
        changes = [predictions[age] - predictions[age + 1] for age in range(count - 1)]
        expected = sum_with_pywavelets(x, [state - 0.75 * predictions[0], *changes], TERMS[:count])
        assert (result is x, result.dtype) == (count == 0, dtype)
        assert (result - expected).abs().max() < TOLERANCE[dtype]


def test_final_step_requires_history_and_uses_a_copy_of_its_start_state():
    def get_last_correction(edit, **options):
        corrector, (x, denoised) = (
            FixedWeightCorrector(get_constant_weights, sigmas=[2, 1, 0], **options),
            draw_pair((2, 8, 8)),
        )
        corrector.begin(denoised, 2)
        edit(corrector.end(x, 1))
        corrector.begin(denoised, 1)
        return corrector.end(denoised, 0) - denoised

    assert get_last_correction(torch.clone).any()
    assert torch.equal(get_last_correction(torch.Tensor.zero_), get_last_correction(torch.clone))
    assert not get_last_correction(torch.clone, has_history=False).any()


def test_step_without_weights_is_skipped_but_enters_the_history():
    corrector = FixedWeightCorrector(lambda sigma, sigma_next: None)
    (x, first, result), (_, second, _) = run_steps(corrector, [(3, 2), (2, 1)])
    assert result is x
    assert torch.equal(corrector.get_terms(x, 1.0)[1], second - first)


def test_change_of_shape_resets_the_history():
    corrector = FixedWeightCorrector(get_constant_weights)
    x, denoised = draw_pair((2, 8, 8))
    corrector.begin(denoised[..., :4], 4)
    corrector.begin(denoised, 3)
    assert len(corrector.get_terms(x, 1.0)) == 1


def test_subclass_can_compute_weights_from_the_terms():
    class PredictionCorrector(FixedWeightCorrector):
        def get_weights(self, x, sigma_next):
            steps.append((self.sigma, sigma_next, len(self.get_terms(x, 1.0))))
            return Weights([[-1.0, -1.0]])

    steps = []
    for _, denoised, result in run_steps(
        PredictionCorrector(get_constant_weights), [(3, 2), (2, 1)]
    ):
        torch.testing.assert_close(result, denoised)
    assert steps == [(3, 2, 1), (2, 1, 2)]


class TensorRecorder(torch.overrides.TorchFunctionMode):
    """Every tensor that torch returns: its device and type, and a weak reference."""

    def __init__(self):
        super().__init__()
        self.kinds, self.references = set(), []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.kinds.add((tensor.device.type, tensor.dtype))
                self.references.append(weakref.ref(tensor))
        return result


def run_six_steps(like, wavelet="haar"):
    corrector = FixedWeightCorrector(
        get_constant_weights, partial(add_bands, wavelet=wavelet), sigmas=[1 - 0.9, 0]
    )
    for sigma in range(6, 0, -1):
        corrector.begin(torch.ones_like(like), sigma)
        result = corrector.end(like, sigma - 0.9)
        assert (result.shape, result.dtype) == (like.shape, like.dtype)
    return corrector


def test_corrector_retains_three_latents():
    x = torch.zeros(2, 8, 8)
    with TensorRecorder() as results:
        corrector = run_six_steps(x)
    assert (
        len({id(reference()) for reference in results.references if reference() is not None}) == 3
    )
    corrector.begin(x, 0.1)
    assert len(corrector.get_terms(x, 1.0)) == 3


@pytest.mark.parametrize("wavelet", ["haar", "db4"])
def test_corrector_uses_no_device_read_float64_or_cpu_tensor(wavelet):
    """Meta tensors hold no values, so reading one back raises."""
    x = torch.empty(1, 4, 33, 70, device="meta", dtype=torch.float16)
    with TensorRecorder() as first:
        run_six_steps(x, wavelet)
    with TensorRecorder() as second:
        run_six_steps(x, wavelet)
    assert ("meta", torch.float64) not in first.kinds
    assert second.kinds == {("meta", torch.float16), ("meta", torch.float32)}


@pytest.mark.parametrize("wavelet", ["haar", "db4"])
def test_corrector_supports_an_empty_batch(wavelet):
    run_six_steps(torch.zeros(0, 4, 8, 8), wavelet)
