"""`google/ddpm-cifar10-32` in ComfyUI, against loops written from the paper's equations."""

import comfy.sample
import pytest
import torch
from comfy.k_diffusion.sampling import default_noise_sampler

from devtools.cifar import create_empty_latent, load_cifar_model, load_cifar_unet
from devtools.comfyui import execute_node
from devtools.runs import run_ksampler, sample_latent
from support.oracle import apply_eq18

ALPHA_BARS = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64), 0)
TIMESTEPS = [999, 749, 499, 249]  # The simple scheduler's, at 4 steps.
SEED, LOW, HIGH = 3, 0.052, 0.01


@pytest.fixture(scope="module")
def cifar():
    return load_cifar_model()


def predict_noise(x, timestep):
    unet = load_cifar_unet()
    return unet(x.to(unet.device), timestep).sample.cpu()


def sample_in_comfyui(cifar, sampler, form):
    schedule = execute_node("DCWScheduleVariance", form=form, low=LOW, high=HIGH)
    models = cifar, execute_node("DCWApply", model=cifar, schedule=schedule)
    return [
        sample_latent(model, create_empty_latent(1), sampler, steps=4, seed=SEED)
        for model in models
    ]


def draw_initial_noise():
    return comfy.sample.prepare_noise(create_empty_latent(1)["samples"], SEED)


def test_model_has_the_pretrained_sigma_range(cifar):
    sampling = cifar.model.model_sampling
    assert float(sampling.sigma_min) == pytest.approx(0.0100, abs=1e-4)
    assert float(sampling.sigma_max) == pytest.approx(157.41, abs=0.01)


def test_edm_form_equals_an_euler_loop(cifar):
    sigmas = [float((1 / ALPHA_BARS[t] - 1).sqrt()) for t in TIMESTEPS] + [0.0]
    x = draw_initial_noise() * (1 + sigmas[0] ** 2) ** 0.5
    for timestep, sigma, sigma_next in zip(TIMESTEPS, sigmas, sigmas[1:], strict=False):
        noise = predict_noise(x / (1 + sigma**2) ** 0.5, timestep)
        denoised, x = x - sigma * noise, x + (sigma_next - sigma) * noise
        if sigma_next > 0:
            x = apply_eq18(x, denoised, LOW * sigma / sigmas[0], HIGH * (1 - sigma / sigmas[0]))
    baseline, actual = sample_in_comfyui(cifar, "euler", "edm")
    assert (actual - x).norm() < 0.002 * (baseline - x).norm()


def test_ddpm_form_equals_the_paper_loop(cifar):
    """Eq. 5, 13, 18, 20 and 21, in the paper's variance-preserving coordinates."""
    x = draw_initial_noise()
    fresh_noise = default_noise_sampler(x.to(cifar.load_device), seed=SEED)
    bars = [float(ALPHA_BARS[t]) for t in TIMESTEPS] + [1.0]
    for timestep, bar, bar_next in zip(TIMESTEPS, bars, bars[1:], strict=False):
        clean = (x - (1 - bar) ** 0.5 * predict_noise(x, timestep)) / bar**0.5
        alpha = bar / bar_next
        deviation = ((1 - bar_next) / (1 - bar) * (1 - alpha)) ** 0.5
        x = (bar_next**0.5 * (1 - alpha) * clean + alpha**0.5 * (1 - bar_next) * x) / (1 - bar)
        if bar_next < 1:
            x = x + deviation * fresh_noise(None, None).cpu()
            x = apply_eq18(x, clean, LOW * deviation, HIGH * (1 - deviation))
    baseline, actual = sample_in_comfyui(cifar, "ddpm", "ddpm")
    assert (actual - x).norm() < 0.002 * (baseline - x).norm()


def test_sampling_nodes_are_bit_identical_and_add_no_model_call(cifar, record_calls):
    recording_model, call_sigmas = record_calls(cifar)
    latent, options = create_empty_latent(1), {"steps": 3, "seed": SEED}

    def sample_with_each_node(strength):
        euler = execute_node("KSamplerSelect", sampler_name="euler")
        dcw_inputs = {"strength": strength, "model_kind": "ordinary"}
        advanced = {"steps": 3, "noise_seed": SEED, **dcw_inputs}
        return [
            run_ksampler(
                execute_node("DCWApply", model=recording_model, **dcw_inputs), latent, **options
            )["samples"],
            sample_latent(
                recording_model,
                latent,
                execute_node("DCWSampler", sampler=euler, **dcw_inputs),
                **options,
            ),
            run_ksampler(recording_model, latent, "DCWKSampler", **dcw_inputs, **options)[
                "samples"
            ],
            run_ksampler(recording_model, latent, "DCWKSamplerAdvanced", **advanced)["samples"],
        ]

    baseline = run_ksampler(recording_model, latent, **options)["samples"]
    assert all(torch.equal(result, baseline) for result in sample_with_each_node(0.0))
    first, *others = sample_with_each_node(1.0)
    assert all(torch.equal(result, first) for result in others)
    assert not torch.equal(first, baseline)
    assert len(call_sigmas) == 9 * 3


def test_adaptive_form_is_equivalent_for_eps_and_flow(cifar):
    sigmas, schedule = (
        torch.tensor([80.0, 12.0, 2.0, 0.5, 0.0]),
        execute_node("DCWScheduleConstant"),
    )
    flow, eps = (
        execute_node("DCWApply", model=m, schedule=schedule)
        for m in (load_cifar_model(flow_shift=1), cifar)
    )
    as_flow = sample_latent(flow, create_empty_latent(1), sigmas=sigmas / (1 + sigmas))
    as_eps = sample_latent(eps, create_empty_latent(1), sigmas=sigmas)
    baseline = sample_latent(cifar, create_empty_latent(1), sigmas=sigmas)
    assert (as_flow - as_eps).norm() < 0.01 * (baseline - as_eps).norm()
