from itertools import pairwise

import comfy.controlnet
import comfy.hooks
import comfy.samplers
import pytest
import torch

from devtools.comfyui import execute_node, get_node_outputs, import_package_module
from devtools.denoisers import create_conditioning
from devtools.mixture import create_mixture_model
from devtools.runs import (
    create_run_inputs,
    get_context,
    run_ksampler,
    sample_latent,
    sample_reference_solution,
)
from support.metrics import compute_median_snr


def accelerate(model, **inputs):
    return execute_node("DCWAccelerate", model=model, **inputs)


def get_sigmas(model, steps=20, **inputs):
    return execute_node("BasicScheduler", model=model, scheduler="simple", steps=steps, **inputs)


@pytest.mark.parametrize(
    ("steps", "speedup", "expected"),
    [(20, 2, 10), (25, 2, 12), (20, 4, 5), (33, 1.1, 30), (20, 1, 20), (8, 2, 5), (4, 2, 4)],
)
def test_accelerate_samples_a_subset_of_the_input_sigmas(
    model, latent, record_calls, get_statuses, steps, speedup, expected
):
    recording_model, call_sigmas = record_calls(model)
    sample_latent(accelerate(recording_model, speedup=speedup), latent, steps=steps, cfg=5.0)
    sigmas = get_sigmas(model, steps).tolist()
    assert (len(call_sigmas), call_sigmas[0]) == (expected, sigmas[0])
    assert set(call_sigmas) <= set(sigmas)
    (status,) = get_statuses()
    assert f"{expected} of {steps} steps, corrected." in status
    assert ("Fewer steps would harm" in status) == (steps < 10)


@pytest.mark.parametrize("flow", [False, True])
def test_accelerate_has_a_higher_snr_than_euler_with_twice_the_steps(flow):
    model, latent = create_mixture_model(flow), {"samples": torch.zeros(8, 4, 32, 32)}
    run = {"steps": 20, "cfg": 4.0}
    reference = sample_reference_solution(
        create_run_inputs(model, latent, **run), seed=31, call_count=100
    )
    accelerated, full = (
        sample_latent(variant, latent, seed=31, **run) for variant in (accelerate(model), model)
    )
    assert compute_median_snr(accelerated, reference) > compute_median_snr(full, reference) + 2


@pytest.mark.parametrize(
    ("sampler", "steps", "cfg", "model_kind"),
    [
        ("euler", 8, 1.0, "auto"),
        ("euler", 20, 5.0, "distilled"),
        ("lcm", 20, 5.0, "auto"),
        ("euler_cfg_pp", 20, 5.0, "auto"),
        ("euler", 1, 5.0, "ordinary"),
    ],
)
def test_run_that_is_not_corrected_is_not_thinned(
    model, latent, get_statuses, sampler, steps, cfg, model_kind
):
    models = accelerate(model, model_kind=model_kind), model
    assert torch.equal(
        *(sample_latent(variant, latent, sampler, steps=steps, cfg=cfg) for variant in models)
    )
    assert "Skipped" in get_statuses()[-1]


@pytest.mark.parametrize(
    ("sampler", "expected"), [("euler_ancestral", 14), ("dpmpp_2m_sde", 14), ("er_sde", 10)]
)
def test_sampler_with_low_noise_retention_is_thinned_less(
    model, latent, get_statuses, sampler, expected
):
    sample_latent(accelerate(model), latent, sampler, steps=20, cfg=5.0)
    assert f"{expected} of 20 steps, corrected." in get_statuses()[-1]
    assert ("adds noise" in get_statuses()[-1]) == (expected > 10)


def test_run_with_a_step_cache_is_not_thinned(model, latent, record_calls, get_statuses):
    recording_model, call_sigmas = record_calls(model)
    recording_model.model_options["transformer_options"]["rel_l1_thresh"] = 0.2
    sample_latent(accelerate(recording_model), latent, steps=20, cfg=5.0)
    assert len(call_sigmas) == 20
    assert "cache node" in get_statuses()[-1]


def test_distillation_guard_uses_the_original_step_count(model, latent, get_statuses):
    sample_latent(accelerate(model, speedup=2.8), latent, steps=20, cfg=1.0)
    assert "7 of 20 steps, corrected" in get_statuses()[-1]


def test_thinned_stages_share_their_boundary_sigma(model, latent, record_calls):
    recording_model, call_sigmas = record_calls(model)
    stage = {"node_id": "KSamplerAdvanced", "steps": 20, "cfg": 3.5}
    accelerated = accelerate(recording_model)
    middle = run_ksampler(
        accelerated, latent, end_at_step=10, return_with_leftover_noise="enable", **stage
    )
    result = run_ksampler(accelerated, middle, start_at_step=10, add_noise="disable", **stage)
    assert (len(call_sigmas), call_sigmas[5]) == (10, get_sigmas(model)[10])
    baseline = run_ksampler(model, latent, **stage)
    assert compute_median_snr(result["samples"], baseline["samples"]) > 15


def test_node_nearest_the_sampler_takes_precedence(model, latent, record_calls, get_statuses):
    recording_model, call_sigmas = record_calls(model)
    accelerated, euler = (
        accelerate(recording_model, speedup=4),
        execute_node("KSamplerSelect", sampler_name="euler"),
    )
    for patched, sampler, expected in (
        (accelerate(accelerated), euler, 10),
        (accelerate(execute_node("DCWApply", model=recording_model)), euler, 10),
        (execute_node("DCWApply", model=accelerated), euler, 20),
        (execute_node("DCWApply", model=accelerated, strength=0.0), euler, 20),
        (accelerated, execute_node("DCWSampler", sampler=euler), 20),
    ):
        call_sigmas.clear()
        sample_latent(patched, latent, sampler, steps=20, cfg=5.0)
        assert len(call_sigmas) == expected
    assert any("Not used" in status for status in get_statuses())


def test_progress_and_wrappers_receive_the_thinned_sigmas(model, latent):
    sigma_lists, reports = [], []

    def record_sigmas(executor, noise, latent_image, sampler, sigmas, *args, **kwargs):
        sigma_lists.append(sigmas)
        return executor(noise, latent_image, sampler, sigmas, *args, **kwargs)

    def record_published(apply_model, args):
        sigma_lists.append(args["c"]["transformer_options"]["sample_sigmas"])
        return apply_model(args["input"], args["timestep"], **args["c"])

    recording_model = model.clone()
    recording_model.add_wrapper("outer_sample", record_sigmas)
    recording_model.set_model_unet_function_wrapper(record_published)
    guider, sampler, sigmas, _ = create_run_inputs(
        accelerate(recording_model), latent, steps=20, cfg=5.0
    ).values()
    noise = torch.ones_like(latent["samples"])
    guider.sample(noise, 0 * noise, sampler, sigmas, callback=lambda *a: reports.append(a[::3]))
    # One record from the outer wrapper, and one from each of the 10 model calls.
    assert [len(item) for item in sigma_lists] == [11] * 11
    assert reports == [(index, 10) for index in range(10)]


def test_masked_img2img_preserves_values_outside_the_mask(model, image_latent):
    mask, sigmas = torch.ones(16, 16).tril(), get_sigmas(model, denoise=0.6)
    masked = {**image_latent, "noise_mask": mask}
    accelerated, full = (
        sample_latent(variant, masked, sigmas=sigmas, cfg=4.0)
        for variant in (accelerate(model), model)
    )
    torch.testing.assert_close(accelerated[..., mask == 0], full[..., mask == 0])
    assert compute_median_snr(accelerated, full) > 20


def test_short_prompt_range_keeps_its_steps(model, latent, record_calls):
    recording_model, call_sigmas = record_calls(model)
    short_range = execute_node(
        "ConditioningSetTimestepRange", conditioning=create_conditioning(1), start=0.33, end=0.38
    )
    prompts = create_conditioning(0) + short_range, create_conditioning(0)
    sample_latent(
        accelerate(recording_model, speedup=4), latent, steps=20, cfg=5.0, prompts=prompts
    )
    assert set(get_sigmas(model)[7:9].tolist()) <= set(call_sigmas)
    assert len(set(call_sigmas)) < 20


def test_thinning_retains_the_controlnet_range_boundaries(model, latent):
    first, second = comfy.controlnet.ControlBase(), comfy.controlnet.ControlBase()
    first.timestep_percent_range = (0.42, 0.58)
    prompt = [[create_conditioning(1)[0][0], {"control": second.set_previous_controlnet(first)}]]
    inputs = create_run_inputs(
        model, latent, steps=20, cfg=5.0, prompts=(prompt, create_conditioning(0))
    )
    options = import_package_module("nodes.runtime.acceleration").AccelerationHandler(speedup=4)
    indices, _ = options.plan_run(get_context(inputs))
    assert {9, 12} <= set(indices)
    assert len(indices) < 21


def test_sampler_without_a_sampler_function_is_skipped(model, latent, get_statuses):
    class OneStep(comfy.samplers.Sampler):
        def sample(self, guider, sigmas, extra_args, callback, noise, *_):
            return guider(noise, sigmas[-2:-1].expand(len(noise)), **extra_args)

    models = accelerate(model), model
    assert torch.equal(
        *(sample_latent(variant, latent, OneStep(), steps=20, cfg=5.0) for variant in models)
    )
    assert "does not expose its steps" in get_statuses()[-1]


@pytest.mark.parametrize("sampler", ["euler", "dpmpp_2m", "uni_pc", "euler_ancestral"])
def test_denoised_output_includes_the_final_correction(model, latent, sampler):
    inputs = create_run_inputs(accelerate(model), latent, sampler, steps=20, cfg=5.0)
    output, denoised = get_node_outputs(
        "SamplerCustomAdvanced", noise=execute_node("RandomNoise"), **inputs
    )
    # uni_pc writes 0.001 over the last σ, for which ComfyUI then rescales a flow model's output.
    torch.testing.assert_close(output["samples"], denoised["samples"], rtol=1.1e-3, atol=0)


def test_thinning_retains_hook_keyframe_sigmas(model, latent, record_calls, get_statuses):
    recording_model, call_sigmas = record_calls(model)
    hooks = comfy.hooks.create_hook_lora({}, strength_model=1.0, strength_clip=0.0)
    keyframes = comfy.hooks.HookKeyframeGroup()
    for strength, percent in ((0.0, 0.0), (1.0, 0.13)):
        keyframes.add(comfy.hooks.HookKeyframe(strength, percent))
    hooks.set_keyframes_on_hooks(keyframes)
    prompts = (
        comfy.hooks.set_hooks_for_conditioning(create_conditioning(1), hooks),
        create_conditioning(0),
    )
    sample_latent(accelerate(recording_model), latent, steps=20, cfg=5.0, prompts=prompts)
    assert sorted(set(call_sigmas), reverse=True)[:4] == get_sigmas(model)[:4].tolist()
    assert "11 of 20 steps, corrected. Fewer steps around a change" in get_statuses()[-1]


def test_thinning_preserves_per_step_cfg_scales(model, latent):
    sigmas, scale_by_sigma = get_sigmas(model), {}

    class ScheduledGuider(comfy.samplers.CFGGuider):
        def predict_noise(self, x, timestep, model_options, seed=None):
            steps = model_options["transformer_options"]["sample_sigmas"].tolist()
            assert len(self.cfg) == len(steps) - 1
            scale_by_sigma[float(timestep[0])] = self.cfg[steps.index(float(timestep[0]))]
            return x / 2

    guider, scales = ScheduledGuider(accelerate(model)), [3.0 + index for index in range(20)]
    guider.set_conds(create_conditioning(1), create_conditioning(0))
    guider.set_cfg(scales)
    noise = torch.ones_like(latent["samples"])
    guider.sample(noise, 0 * noise, comfy.samplers.sampler_object("euler"), sigmas)
    assert len(scale_by_sigma) == 10
    assert scale_by_sigma.items() <= dict(zip(sigmas.tolist(), scales, strict=False)).items()
    assert guider.cfg is scales


def test_uni_pc_is_repeatable_with_cached_sigmas(model, latent):
    inputs = create_run_inputs(accelerate(model), latent, "uni_pc", steps=20, cfg=5.0)
    noise = execute_node("RandomNoise", noise_seed=1)
    runs = [
        execute_node("SamplerCustomAdvanced", noise=noise, **inputs)["samples"] for _ in range(2)
    ]
    assert torch.equal(*runs)
    assert all(a > b for a, b in pairwise(inputs["sigmas"].tolist()))


@pytest.mark.parametrize("speedup", [0.5, 11, float("nan")])
def test_speedup_out_of_range_is_rejected(model, speedup):
    with pytest.raises(ValueError, match="speedup"):
        accelerate(model, speedup=speedup)
