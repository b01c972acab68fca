"""Pipelines around an exact denoiser, compared with the node and with the reference solution."""

from itertools import pairwise
from types import SimpleNamespace

import comfy.samplers
import pytest
import torch
from diffusers import FluxPipeline

from dcw_core import Constant
from dcw_core.diffusers import enable_dcw
from devtools.comfyui import execute_node
from devtools.mixture import create_mixture_model
from devtools.pipelines import create_pipeline, run_pipeline
from devtools.runs import create_run_inputs
from support.metrics import compute_median_snr

SHAPE = (4, 16, 24)
MODELS = {
    flow: create_mixture_model(flow=flow, shape=SHAPE, component_count=4) for flow in (False, True)
}
NOISE = torch.randn(1, *SHAPE, generator=torch.Generator().manual_seed(0))
CFG = 3.0


def get_sigmas(scheduler):
    if hasattr(scheduler, "sigmas"):
        return scheduler.sigmas
    alpha_bars = scheduler.alphas_cumprod[scheduler.timesteps]
    alpha_bars = torch.cat([alpha_bars, scheduler.final_alpha_cumprod[None]])
    return (1 / alpha_bars - 1).sqrt()


def unpack_latent(latent):
    if latent.ndim == 3:
        return FluxPipeline._unpack_latents(latent, *SHAPE[1:], vae_scale_factor=1)
    return latent.reshape(-1, *SHAPE)


@pytest.fixture
def create_exact_pipeline(monkeypatch):
    """`create_pipeline`, with the mixture's denoiser as the network's forward pass."""

    def create(family, scheduler_name, task="", **config):
        pipeline = create_pipeline(family, scheduler_name, task, **config)
        scheduler, is_flow = pipeline.scheduler, scheduler_name.startswith("flow")
        mixture = MODELS[is_flow].model.diffusion_model.network

        def forward(hidden_states, timestep, encoder_hidden_states, **_):
            timestep = timestep.max() * (1000 if family == "flux" else 1)
            sigma = get_sigmas(scheduler)[(scheduler.timesteps - timestep).abs().argmin()]
            x = unpack_latent(hidden_states) * (1 if is_flow else (1 + sigma**2).sqrt())
            denoised = mixture(x, 1 - sigma * is_flow, sigma, encoder_hidden_states)
            output = (x - denoised) / sigma
            if config.get("prediction_type") == "v_prediction":
                output = (output - sigma * denoised) / (1 + sigma**2).sqrt()
            if family == "flux":
                output = FluxPipeline._pack_latents(output, *output.shape)
            return (output.reshape(hidden_states.shape),)

        monkeypatch.setattr(pipeline.transformer if is_flow else pipeline.unet, "forward", forward)
        return pipeline

    return create


def sample_pipeline(pipeline, **arguments):
    if type(pipeline).__name__ == "WanPipeline":
        arguments |= {"num_frames": 1}
    return unpack_latent(run_pipeline(pipeline, cfg=CFG, **arguments))


def get_initial_noise(scheduler):
    """Return the pipeline's first state divided by its σ, as ComfyUI takes it."""
    sigma = get_sigmas(scheduler)[0]
    if sigma > 14:  # ComfyUI itself scales by √(1 + σ²) at the model's highest σ.
        return NOISE
    # SD's `leading` timesteps start at x = noise·√(1 + σ²), and flow models at x = noise.
    return NOISE * ((1 + sigma**2).sqrt() if sigma > 1 else 1) / sigma


def sample_node(model, sampler_name, sigmas, noise, latent=None):
    """Sample in ComfyUI, drawing any fresh noise as the pipeline does."""
    generator = torch.Generator().manual_seed(0)
    torch.randn(NOISE.shape, generator=generator)
    options = {"noise_sampler": lambda *_: torch.randn(NOISE.shape, generator=generator)}
    is_stochastic = sampler_name in ("euler_ancestral", "dpmpp_2m_sde")
    sampler = comfy.samplers.ksampler(sampler_name, options if is_stochastic else {})
    inputs = create_run_inputs(model, latent or {"samples": 0 * NOISE}, sampler, sigmas, cfg=CFG)
    source = SimpleNamespace(seed=0, generate_noise=lambda _: noise)
    return execute_node("SamplerCustomAdvanced", noise=source, **inputs)["samples"]


CASES = [
    ("sd", "euler", "euler", {}),
    ("sd", "euler", "euler", {"prediction_type": "v_prediction"}),
    ("sd", "euler_ancestral", "euler_ancestral", {}),
    ("sd", "ddim", "euler", {}),
    ("sd", "ddim", "euler", {"timestep_spacing": "trailing", "set_alpha_to_one": True}),
    ("sd", "dpmpp_2m", "dpmpp_2m", {}),
    ("sd", "dpmpp_2m", "dpmpp_2m", {"prediction_type": "v_prediction"}),
    ("sd", "dpmpp_2m_sde", "dpmpp_2m_sde", {}),
    ("sdxl", "uni_pc", "euler", {}),
    ("flux", "flow_euler", "euler", {}),
    ("wan", "flow_dpmpp_2m", "euler", {}),
    ("wan", "flow_uni_pc", "euler", {}),
]


@pytest.mark.parametrize(("family", "scheduler", "sampler", "config"), CASES, ids=str)
def test_pipeline_equals_the_node(create_exact_pipeline, family, scheduler, sampler, config):
    pipeline = create_exact_pipeline(family, scheduler, **config)
    baseline = sample_pipeline(pipeline)
    enable_dcw(pipeline)
    result = sample_pipeline(pipeline)
    model = execute_node("DCWApply", model=MODELS[scheduler.startswith("flow")])
    sigmas, noise = get_sigmas(pipeline.scheduler), get_initial_noise(pipeline.scheduler)
    expected = sample_node(model, sampler, sigmas, noise)
    assert (result - expected).norm() < 0.01 * (result - baseline).norm()


def test_ddim_with_eta_is_corrected_as_euler_ancestral(create_exact_pipeline):
    pipeline = create_exact_pipeline("sd", "ddim")
    baseline = sample_pipeline(pipeline, eta=1.0)
    enable_dcw(pipeline)
    result = sample_pipeline(pipeline, eta=1.0)
    sigmas, noise = get_sigmas(pipeline.scheduler), get_initial_noise(pipeline.scheduler)
    expected = sample_node(
        execute_node("DCWApply", model=MODELS[False]), "euler_ancestral", sigmas, noise
    )
    assert (result - expected).norm() < 0.01 * (result - baseline).norm()


@pytest.mark.parametrize("task", ["Img2Img", "Inpaint"])
@pytest.mark.parametrize("family", ["sd", "sdxl"])
def test_img2img_and_inpainting_equal_the_node(create_exact_pipeline, family, task):
    pipeline = create_exact_pipeline(family, "euler", task)
    latent = {"samples": torch.randn(NOISE.shape, generator=torch.Generator().manual_seed(1))}
    arguments = {"image": latent["samples"], "strength": 0.7}
    if task == "Inpaint":
        latent["noise_mask"] = (torch.arange(24) >= 10).float().expand(1, 1, 16, 24)
        arguments |= {"mask_image": latent["noise_mask"], "masked_image_latents": 0 * NOISE}
    baseline = sample_pipeline(pipeline, **arguments)
    enable_dcw(pipeline)
    result = sample_pipeline(pipeline, **arguments)
    model = execute_node("DCWApply", model=MODELS[False])
    expected = sample_node(model, "euler", pipeline.scheduler.sigmas[3:], NOISE, latent)
    assert (result - expected).norm() < 0.001 * (result - baseline).norm()


@pytest.mark.parametrize(("family", "scheduler", "sampler", "config"), CASES, ids=str)
def test_corrected_pipeline_is_closer_to_the_reference_solution(
    create_exact_pipeline, family, scheduler, sampler, config
):
    pipeline = create_exact_pipeline(family, scheduler, **config)
    baseline = sample_pipeline(pipeline)
    enable_dcw(pipeline)
    result = sample_pipeline(pipeline)
    reference = compute_reference(pipeline.scheduler, scheduler.startswith("flow"), sampler)
    assert compute_median_snr(result, reference) > compute_median_snr(baseline, reference)


def compute_reference(scheduler, is_flow, sampler_name):
    """Solve each step in 40 substeps, then add the noise that the sampler adds in that step."""
    mixture, sigmas = MODELS[is_flow].model.diffusion_model.network, get_sigmas(scheduler)
    x = NOISE * (1 if is_flow else (1 + sigmas[0] ** 2).sqrt())
    labels = torch.tensor([[0.0], [1.0]])
    generator = torch.Generator().manual_seed(0)
    torch.randn(NOISE.shape, generator=generator)
    is_stochastic = sampler_name in ("euler_ancestral", "dpmpp_2m_sde")
    for sigma, sigma_next in pairwise(sigmas):
        sigma_down = sigma_next**2 / sigma if is_stochastic else sigma_next
        for start, end in pairwise(torch.linspace(sigma, sigma_down, 41)):
            negative, positive = mixture(x.expand(2, *SHAPE), 1 - start * is_flow, start, labels)
            x = torch.lerp(negative.lerp(positive, CFG), x, end / start)
        sigma_up = (sigma_next**2 - sigma_down**2).sqrt()
        x = x + sigma_up * torch.randn(NOISE.shape, generator=generator)
    return x


def test_fixed_schedule_equals_the_node_for_dpmpp_2m_and_uni_pc(create_exact_pipeline):
    options = {"form": "literal", "low": 0.01, "high": 0.01}
    effects = {}
    for name in ("uni_pc", "dpmpp_2m"):
        pipeline = create_exact_pipeline("sd", name)
        baseline = sample_pipeline(pipeline)
        enable_dcw(pipeline, schedule=Constant(**options))
        effects[name] = sample_pipeline(pipeline) - baseline
    model = execute_node(
        "DCWApply", model=MODELS[False], schedule=execute_node("DCWScheduleConstant", **options)
    )
    noise = get_initial_noise(pipeline.scheduler)
    expected = sample_node(model, "dpmpp_2m", pipeline.scheduler.sigmas, noise) - baseline
    assert (effects["dpmpp_2m"] - expected).norm() < 0.01 * expected.norm()
    assert (effects["uni_pc"] - expected).norm() < 0.05 * expected.norm()
