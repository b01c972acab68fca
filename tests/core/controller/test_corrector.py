import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dcw_core import DEFAULT, Conditions, Corrector, Sampler, Variance
from dcw_core.controller.network import MAX_OUTPUT, load_controller
from dcw_core.controller.step_features import StepFeatures, compute_step_features
from dcw_core.dry_run import EULER
from dcw_core.layout import LatentLayout, Stream
from support.memory import MemoryTracker
from training.problems import build_grid
from training.sampling import build_learned_correction
from training.sampling import sample as sample_in_training

EPS, FLOW = Conditions(sigma_max=14.6), Conditions(sigma_max=1.0, flow=True)
SIGMAS = [14.6, 6.0, 3.0, 1.6, 0.8, 0.3, 0.0]


def draw_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def denoise_binary(x, sigma):
    """Exact for values that are -1 or 1 plus Gaussian noise of variance 0.25."""
    variance = 0.25 + sigma**2
    mean = torch.tanh(x / variance)
    return mean + (x - mean) * 0.25 / variance


def sample_corrected(x, denoise=denoise_binary, sigmas=SIGMAS, conditions=EPS, **options):
    return EULER.run(denoise, x, sigmas, DEFAULT.corrector(sigmas, conditions, **options))


def get_error(result, start):
    sigmas = torch.linspace(math.atan(SIGMAS[0]), 0, 3001).tan().tolist()
    return (result - EULER.run(denoise_binary, start, sigmas, Corrector())).norm()


def test_corrector_halves_the_euler_error():
    start = 14.6 * draw_noise(1, 4, 16, 16)
    baseline = EULER.run(denoise_binary, start, SIGMAS, Corrector())
    assert get_error(sample_corrected(start), start) < 0.5 * get_error(baseline, start)


def test_corrector_equals_the_training_loop():
    noise, controller = draw_noise(2, 4, 16, 16), load_controller(torch.device("cpu"))

    def denoise(x, angle):
        return denoise_binary(x / angle[0].cos(), angle[0].tan())

    grid = build_grid([torch.tensor(SIGMAS).atan().numpy()] * 2)
    expected = sample_in_training(denoise, noise, grid, build_learned_correction(controller, 3, []))
    torch.testing.assert_close(
        sample_corrected(noise * math.hypot(1, 14.6)), expected, atol=2e-3, rtol=0
    )


def test_corrector_is_equivalent_for_eps_and_flow():
    def denoise_flow(x, time):
        return denoise_binary(x / (1 - time), time / (1 - time))

    start, times = 14.6 * draw_noise(1, 4, 16, 16), [sigma / (1 + sigma) for sigma in SIGMAS]
    as_flow = sample_corrected(start * (1 - times[0]), denoise_flow, times, FLOW)
    torch.testing.assert_close(as_flow, sample_corrected(start), atol=2e-3, rtol=0)


@settings(max_examples=20)
@given(st.integers(1, 3), st.integers(1, 19), st.integers(1, 19), st.floats(-3, 3))
def test_corrector_is_batch_independent_and_scale_equivariant(batch_size, height, width, log_scale):
    start, scale = 14.6 * draw_noise(batch_size, 3, height, width), math.exp(log_scale)
    scaled = sample_corrected(
        scale * start, lambda x, sigma: scale * denoise_binary(x / scale, sigma)
    )
    torch.testing.assert_close(scaled[-1:] / scale, sample_corrected(start[-1:]), atol=2e-2, rtol=0)


def test_dims_select_the_axes():
    start = 14.6 * draw_noise(2, 3, 12, 20)
    channels_last = sample_corrected(start.movedim(1, -1), dims=(1, 2))
    torch.testing.assert_close(channels_last.movedim(-1, 1), sample_corrected(start))
    torch.testing.assert_close(sample_corrected(start[0, 0]), sample_corrected(start[:1, :1])[0, 0])


def test_streams_are_corrected_independently():
    video, audio = 14.6 * draw_noise(2, 3, 2, 8, 8), 14.6 * draw_noise(2, 4, 21, seed=1)
    layout = LatentLayout([Stream((-2, -1), video.shape), Stream((-1,), audio.shape)])
    corrector = DEFAULT.create_corrector_factory(SIGMAS, EPS, EULER, 1.0)(layout)
    result = EULER.run(denoise_binary, layout.merge([video, audio]), SIGMAS, corrector)
    torch.testing.assert_close(
        layout.split(result), [sample_corrected(video), sample_corrected(audio, dims=(-1,))]
    )


def test_statistics_exclude_values_outside_the_mask():
    mask = torch.zeros(1, 1, 16, 16)
    mask[..., :8] = 1

    def sample_masked(outside_scale):
        corrector = DEFAULT.corrector(SIGMAS, EPS)
        x = 14.6 * draw_noise(1, 4, 16, 16) * mask.where(mask == 1, outside_scale)
        for sigma, sigma_next in pairwise(SIGMAS):
            denoised = denoise_binary(x, sigma)
            corrector.begin(denoised, sigma, x)
            stepped = torch.lerp(denoised, x, sigma_next / sigma)
            x = corrector.end(stepped, sigma_next, mask)
            assert torch.equal(x[..., 8:], stepped[..., 8:])
        return x[..., :8]

    torch.testing.assert_close(sample_masked(1.0), sample_masked(30.0))


def test_starting_state_is_optional():
    def run(denoise, x, sigmas, corrector):
        for sigma, sigma_next in pairwise(sigmas):
            denoised = denoise(x, sigma)
            corrector.begin(denoised, sigma)
            x = corrector.end(x.lerp_(denoised, 1 - sigma_next / sigma), sigma_next)
        return x

    start = 14.6 * draw_noise(1, 4, 16, 16)
    corrector = DEFAULT.corrector(SIGMAS, EPS, sampler=Sampler(run))
    result = run(denoise_binary, start.clone(), SIGMAS, corrector)
    torch.testing.assert_close(result, sample_corrected(start), atol=1e-3, rtol=0)


@pytest.mark.parametrize("value", [0.0, 0.7])
def test_constant_prediction_stays_finite_and_gets_no_noise(value):
    result = sample_corrected(
        14.6 * draw_noise(1, 4, 16, 16), lambda x, _: torch.full_like(x, value)
    )
    assert result.std() < 1e-6
    assert result.mean() == pytest.approx(value, rel=0.3)


@given(st.integers(0, 1000))
def test_weights_are_bounded_for_extreme_features(seed):
    steps = compute_step_features(torch.tensor([SIGMAS]).atan(), torch.ones(1, 6))
    last_step = StepFeatures(*(field[-1] for field in steps))
    weights = load_controller(torch.device("cpu"))(last_step, 1e4 * draw_noise(1, 5, 19, seed=seed))
    assert (weights.abs() <= MAX_OUTPUT * last_step.term_scales).all()
    assert not weights[..., 0].any()


def test_corrector_retains_four_latents():
    corrector = DEFAULT.corrector(SIGMAS, EPS)
    with MemoryTracker() as memory:
        x = draw_noise(1, 4, 128, 128)
        for sigma, sigma_next in pairwise(SIGMAS[:-1]):
            corrector.begin(denoise_binary(x, sigma), sigma)
            x = corrector.end(x, sigma_next)
        assert memory.live_bytes / x.nbytes - 1 == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_corrector_preserves_the_state_dtype(dtype):
    start = 14.6 * draw_noise(1, 4, 16, 16)
    result = sample_corrected(start.to(dtype))
    assert result.dtype == dtype
    assert (result - sample_corrected(start)).norm() < 0.05 * result.float().norm()


def test_corrector_supports_autocast_and_enabled_gradients():
    start = 14.6 * draw_noise(1, 4, 16, 16)
    with torch.autocast("cpu"):
        result = sample_corrected(start.clone().requires_grad_())
    assert torch.equal(result, sample_corrected(start))
    assert not result.requires_grad


@pytest.mark.parametrize("schedule", [DEFAULT, Variance(form="edm")], ids=["default", "edm"])
def test_corrector_rejects_mismatched_shapes_sigmas_and_conditions(schedule):
    corrector = schedule.corrector(SIGMAS, EPS)
    corrector.begin(torch.zeros(1, 4, 8, 8), 14.6)
    with pytest.raises(ValueError, match=r"\[1, 4, 8, 8\].*\[2, 4, 8, 8\]"):
        corrector.end(torch.zeros(2, 4, 8, 8), 6.0)
    with pytest.raises(ValueError, match="not among the sigmas"):
        corrector.end(torch.zeros(1, 4, 8, 8), 5.0)
    with pytest.raises(ValueError, match="flow is True"):
        schedule.corrector(SIGMAS, FLOW)
    with pytest.raises(ValueError, match="flow is False"):
        schedule.corrector([1.0, 0.5, 0.0], Conditions(sigma_max=1.0))
