"""The sampling nodes with masks, split runs, guiders, other patches and invalid inputs."""

import gc
import logging
from functools import partial

import comfy.cldm.cldm
import comfy.controlnet
import comfy.model_management
import comfy.ops
import comfy.sd
import pytest
import torch
from safetensors import safe_open

from devtools.comfyui import ROOT, execute_node, get_node_outputs
from devtools.denoisers import create_conditioning, create_gaussian_model
from devtools.mixture import create_mixture_model
from devtools.runs import apply_dcw, create_run_inputs, run_ksampler, sample_latent
from devtools.tiny_models import (
    EMBEDDING_WIDTH,
    create_prompts,
    create_tiny_model,
    randomize_weights,
)
from support.assertions import is_changed
from support.oracle import apply_constant_correction, assert_exact, create_rewritten_sampler


def test_batch_items_are_corrected_independently(model, latent):
    batch = run_ksampler(apply_dcw(model), latent)["samples"]
    single = run_ksampler(apply_dcw(model), {"samples": latent["samples"][:1], "batch_index": [1]})[
        "samples"
    ]
    torch.testing.assert_close(single[0], batch[1], atol=1e-4, rtol=0)


def test_img2img_matches_the_oracle(model, image_latent, constant_schedule):
    sigmas = execute_node("BasicScheduler", model=model, scheduler="simple", steps=5, denoise=0.5)
    assert_exact(
        run_ksampler(
            apply_dcw(model, schedule=constant_schedule), image_latent, steps=5, denoise=0.5
        )["samples"],
        sample_latent(
            model,
            image_latent,
            create_rewritten_sampler("euler", apply_constant_correction),
            sigmas,
        ),
        sample_latent(model, image_latent, "euler", sigmas),
    )


ORACLE_SAMPLERS = ["euler", "euler_ancestral", "heun", "dpmpp_2m", "ddim"]


def create_mask(soft):
    ramp = (torch.arange(16) - 4.0).clamp(0, 8) / 8
    return (ramp if soft else ramp.ceil()).expand(1, 1, 16, 16)


@pytest.mark.parametrize("end", [None, -2])
@pytest.mark.parametrize("soft", [False, True])
class TestInpainting:
    @pytest.fixture
    def sample_masked(self, model, image_latent, soft, end):
        masked = {**image_latent, "noise_mask": create_mask(soft)}
        sigmas = execute_node("BasicScheduler", model=model, scheduler="simple", steps=6)[:end]
        return lambda variant, sampler: sample_latent(variant, masked, sampler, sigmas)

    @pytest.mark.parametrize("name", [*ORACLE_SAMPLERS, "uni_pc"])
    def test_values_outside_the_mask_are_preserved(
        self, model, constant_schedule, sample_masked, name
    ):
        baseline = sample_masked(model, name)
        actual = sample_masked(apply_dcw(model, schedule=constant_schedule), name)
        assert torch.equal(actual[..., :5], baseline[..., :5])
        assert is_changed(actual, baseline)

    @pytest.mark.parametrize("name", ORACLE_SAMPLERS)
    def test_result_matches_the_oracle(self, model, constant_schedule, sample_masked, name, soft):
        oracle = create_rewritten_sampler(
            name, lambda x, d: x + create_mask(soft) * (apply_constant_correction(x, d) - x)
        )
        actual = sample_masked(apply_dcw(model, schedule=constant_schedule), name)
        assert_exact(actual, sample_masked(model, oracle), sample_masked(model, name))


def test_differential_diffusion_uses_the_mask_of_each_step(model, image_latent, constant_schedule):
    differential = execute_node("DifferentialDiffusion", model=model)
    mask_function, step_masks = differential.model_options["denoise_mask_function"], []
    differential.set_model_denoise_mask_function(
        lambda *args, **kwargs: step_masks.append(mask_function(*args, **kwargs)) or step_masks[-1]
    )
    masked = {**image_latent, "noise_mask": create_mask(soft=True)}
    oracle = create_rewritten_sampler(
        "euler", lambda x, d: x + step_masks[-1] * (apply_constant_correction(x, d) - x)
    )
    assert_exact(
        sample_latent(apply_dcw(differential, schedule=constant_schedule), masked),
        sample_latent(differential, masked, oracle),
        sample_latent(differential, masked),
    )


@pytest.mark.parametrize("name", ["euler", "heun", "dpm_2"])
@pytest.mark.parametrize(
    ("schedule_node", "options"),
    [
        ("DCWScheduleVariance", {"form": "edm", "start_percent": 0.2, "end_percent": 0.7}),
        ("DCWScheduleVariance", {"form": "ddpm"}),
        ("DCWSchedulePiecewise", {"form": "literal"}),
    ],
)
def test_split_run_equals_the_unsplit_run(model, latent, name, schedule_node, options):
    assert_split_equals_unsplit(model, latent, name, execute_node(schedule_node, **options))


@pytest.mark.parametrize("name", ["euler", "ddim"])
def test_split_euler_run_equals_the_unsplit_run_with_the_adaptive_form(model, latent, name):
    assert_split_equals_unsplit(model, latent, name, execute_node("DCWScheduleVariance"))


def assert_split_equals_unsplit(model, latent, name, schedule):
    run = partial(run_ksampler, node_id="DCWKSamplerAdvanced", steps=8, sampler_name=name)
    run = partial(run, schedule=schedule)
    first = run(model, latent, end_at_step=3, return_with_leftover_noise="enable")
    second = run(model, first, start_at_step=3, add_noise="disable")
    baseline = run(model, latent, strength=0.0)
    assert_exact(second["samples"], run(model, latent)["samples"], baseline["samples"])


@pytest.mark.parametrize("form", ["adaptive", "edm", "ddpm"])
@pytest.mark.parametrize("sigmas", [[], [0.5], [0.5, 0.5], [0.01, 0.3, 0.6, 0.9], [0.5, 0.5, 0.0]])
def test_sigmas_without_a_correctable_step_give_the_baseline(model, image_latent, form, sigmas):
    patched = apply_dcw(model, schedule=execute_node("DCWScheduleVariance", form=form))
    sigmas = torch.tensor(sigmas)
    assert torch.equal(
        sample_latent(patched, image_latent, sigmas=sigmas),
        sample_latent(model, image_latent, sigmas=sigmas),
    )


def test_non_decreasing_steps_are_skipped(model, latent, constant_schedule, caplog):
    sigmas = torch.tensor([0.9, 0.6, 0.6, 0.7, 0.3, 0.0])
    with caplog.at_level(logging.INFO, "dcw-sampling"):
        assert (
            sample_latent(apply_dcw(model, schedule=constant_schedule), latent, sigmas=sigmas)
            .isfinite()
            .all()
        )
    assert "Corrected 2 of 5 steps" in caplog.text


@pytest.mark.parametrize(
    ("guider", "inputs"),
    [
        ("BasicGuider", ["conditioning"]),
        ("CFGGuider", ["positive", "negative"]),
        ("DualCFGGuider", ["cond1", "cond2", "negative"]),
        ("PerpNegGuider", ["positive", "negative", "empty_conditioning"]),
    ],
)
def test_built_in_guiders_match_the_oracle(constant_schedule, guider, inputs):
    model = create_tiny_model("SD15")
    prompts = {
        name: create_conditioning(float(value), EMBEDDING_WIDTH)
        for value, name in enumerate(inputs)
    }

    def run(model, sampler):
        run_inputs = create_run_inputs(
            model, {"samples": torch.zeros(1, 4, 8, 8)}, sampler, steps=3
        )
        run_inputs["guider"] = execute_node(guider, model=model, **prompts)
        return execute_node(
            "SamplerCustomAdvanced", noise=execute_node("RandomNoise"), **run_inputs
        )["samples"]

    expected = run(model, create_rewritten_sampler("euler", apply_constant_correction))
    assert_exact(
        run(apply_dcw(model, schedule=constant_schedule), "euler"), expected, run(model, "euler")
    )


def apply_lora(model):
    key = "lora_unet_input_blocks_0_0"
    weights = {
        f"{key}.lora_up.weight": torch.full((32, 1, 1, 1), 0.1),
        f"{key}.lora_down.weight": torch.linspace(-1, 1, 36).view(1, 4, 3, 3),
    }
    return comfy.sd.load_lora_for_models(model, None, weights, 1.0, 0.0)[0]


@pytest.mark.parametrize(
    "patch",
    [
        apply_lora,
        lambda model: execute_node("Epsilon Scaling", model=model, scaling_factor=1.05),
        lambda model: execute_node("RescaleCFG", model=model),
        lambda model: execute_node(
            "ModelSamplingDiscrete", model=model, sampling="v_prediction", zsnr=True
        ),
    ],
)
def test_dcw_apply_commutes_with_other_model_patches(patch):
    model = create_tiny_model("SD15")
    schedule = execute_node("DCWScheduleConstant", form="literal", low=0.04, high=0.015)
    run = partial(sample_latent, steps=3, cfg=3.0, prompts=create_prompts())
    latent = {"samples": torch.zeros(1, 4, 8, 8)}
    baseline = run(patch(model), latent)
    assert is_changed(baseline, run(model, latent))
    expected = run(
        patch(model), latent, create_rewritten_sampler("euler", apply_constant_correction)
    )
    assert_exact(run(apply_dcw(patch(model), schedule=schedule), latent), expected, baseline)
    assert_exact(run(patch(apply_dcw(model, schedule=schedule)), latent), expected, baseline)
    assert torch.equal(run(patch(apply_dcw(model)), latent), run(apply_dcw(patch(model)), latent))


def test_controlnet_run_matches_the_oracle(constant_schedule):
    model, (positive, negative) = create_tiny_model("SD15"), create_prompts()
    config = {**model.model.model_config.unet_config, "hint_channels": 3}
    del config["out_channels"]
    network = comfy.cldm.cldm.ControlNet(**config, operations=comfy.ops.disable_weight_init)
    randomize_weights(network)
    control = comfy.controlnet.ControlNet(network, load_device=torch.device("cpu"))
    inputs = {"conditioning": positive, "control_net": control, "image": torch.ones(1, 64, 64, 3)}
    run = partial(
        sample_latent, steps=3, prompts=(execute_node("ControlNetApply", **inputs), negative)
    )
    latent = {"samples": torch.zeros(1, 4, 8, 8)}
    baseline = run(model, latent)
    assert is_changed(baseline, run(model, latent, prompts=(positive, negative)))
    expected = run(model, latent, create_rewritten_sampler("euler", apply_constant_correction))
    assert_exact(run(apply_dcw(model, schedule=constant_schedule), latent), expected, baseline)


@pytest.mark.parametrize("strength", [0.0, 0.5])
def test_node_nearest_the_sampler_takes_precedence(model, latent, strength, caplog):
    euler = execute_node("KSamplerSelect", sampler_name="euler")
    wrapper = partial(execute_node, "DCWSampler", strength=strength, model_kind="ordinary")
    expected = sample_latent(apply_dcw(model, strength=strength), latent)
    caplog.clear()
    with caplog.at_level(logging.INFO, "dcw-sampling"):
        results = [
            sample_latent(apply_dcw(apply_dcw(model), strength=strength), latent),
            sample_latent(apply_dcw(model), latent, wrapper(sampler=euler)),
            sample_latent(
                apply_dcw(model), latent, wrapper(sampler=execute_node("DCWSampler", sampler=euler))
            ),
            run_ksampler(
                apply_dcw(model), latent, "DCWKSampler", strength=strength, model_kind="ordinary"
            )["samples"],
        ]
    assert all(torch.equal(result, expected) for result in results)
    assert caplog.text.count("DCW: Corrected") == (4 if strength else 0)


def test_dcw_apply_does_not_mutate_its_input_and_persists_in_clones(model, latent):
    before = sample_latent(model, latent)
    patched = apply_dcw(model)
    assert torch.equal(
        sample_latent(patched.clone().clone(), latent), sample_latent(patched, latent)
    )
    assert torch.equal(sample_latent(model, latent), before)


def test_previews_receive_the_uncorrected_prediction(model, latent):
    def record_previews(model):
        inputs, previews = create_run_inputs(model, latent, "dpmpp_2m"), []
        with torch.inference_mode():
            inputs["guider"].sample(
                torch.ones(2, 4, 16, 16),
                latent["samples"],
                inputs["sampler"],
                inputs["sigmas"],
                callback=lambda step, denoised, *_: previews.append((step, denoised)),
            )
        return previews

    baseline, actual = record_previews(model), record_previews(apply_dcw(model))
    assert [step for step, _ in actual] == list(range(6))
    assert torch.equal(actual[0][1], baseline[0][1])


@pytest.mark.parametrize("error", [comfy.model_management.InterruptProcessingException, KeyError])
def test_aborted_run_does_not_affect_later_runs(model, latent, error):
    sampler = execute_node(
        "DCWSampler",
        sampler=execute_node("KSamplerSelect", sampler_name="heun"),
        model_kind="ordinary",
    )
    before = sample_latent(model, latent, sampler), sample_latent(apply_dcw(model), latent)

    def raise_error(apply_model, args):
        if args["timestep"][0] < 0.9:
            raise error
        return apply_model(args["input"], args["timestep"], **args["c"])

    failing = apply_dcw(model)
    failing.set_model_unet_function_wrapper(raise_error)
    with pytest.raises(error):
        sample_latent(failing, {"samples": torch.zeros(1, 4, 16, 16)}, sampler)
    assert torch.equal(sample_latent(model, latent, sampler), before[0])
    assert torch.equal(sample_latent(apply_dcw(model), latent), before[1])


def test_repeated_runs_do_not_leak_latents(model, latent):
    """Garbage collection is disabled, so that a reference cycle, which retains VRAM, counts."""
    patched, sampler = (
        apply_dcw(model),
        execute_node("DCWSampler", sampler=execute_node("KSamplerSelect"), model_kind="ordinary"),
    )

    def count_live_latents(runs):
        for _ in range(runs // 2):
            sample_latent(patched, latent, steps=3)
            sample_latent(patched, latent, sampler, steps=3)
        shape = latent["samples"].shape
        return sum(type(o) is torch.Tensor and o.shape == shape for o in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        assert count_live_latents(2) == count_live_latents(200)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("node_id", "inputs", "message"),
    [
        ("DCWApply", {"strength": float("nan")}, "strength must be a finite"),
        ("DCWApply", {"strength": "1"}, "strength must be a valid number"),
        ("DCWApply", {"model_kind": "turbo"}, "model_kind must be one of"),
        ("DCWApply", {"model": "flux"}, "model needs a MODEL"),
        ("DCWApply", {"schedule": {"low": 1}}, "schedule needs a DCW_SCHEDULE"),
        ("DCWSampler", {"sampler": "euler"}, "sampler needs a SAMPLER"),
        ("DCWScheduleVariance", {"wavelet": "hair"}, "wavelet 'hair'"),
        ("DCWScheduleVariance", {"form": "literal"}, "form must be one of"),
        ("DCWScheduleVariance", {"low": float("inf")}, "low must be a finite"),
        ("DCWScheduleConstant", {"levels": 5}, "levels must be less than or equal to 4, not 5"),
        ("DCWScheduleConstant", {"start_percent": 0.8, "end_percent": 0.2}, "start_percent"),
        ("DCWSchedulePiecewise", {"threshold": float("nan")}, "threshold must be"),
    ],
)
def test_invalid_node_inputs_are_rejected(model, node_id, inputs, message):
    required = {"model": model} if node_id == "DCWApply" else {}
    with pytest.raises((TypeError, ValueError), match=message):
        execute_node(node_id, **{**required, **inputs})


def test_invalid_run_inputs_are_rejected_before_any_model_call(model, record_calls):
    recording_model, call_sigmas = record_calls(model)
    small = {"samples": torch.zeros(1, 4, 4, 4)}
    with pytest.raises(ValueError, match="levels is 3, but this latent supports 2"):
        sample_latent(
            apply_dcw(recording_model, schedule=execute_node("DCWScheduleVariance", levels=3)),
            small,
        )
    with pytest.raises(ValueError, match="strength must be a finite"):
        run_ksampler(recording_model, small, "DCWKSampler", strength=float("inf"))
    with pytest.raises(TypeError, match="latent_image needs a LATENT"):
        run_ksampler(recording_model, small["samples"], "DCWKSampler")
    assert not call_sigmas


def test_context_windows_do_not_affect_a_model_with_independent_frames(constant_schedule):
    model, video = create_gaussian_model("FLOW", "Wan21"), {"samples": torch.zeros(1, 16, 9, 8, 8)}
    windows = execute_node(
        "ContextWindowsManual", model=model, context_length=4, context_overlap=1, dim=2
    )

    def run_nodes(variant):
        inputs = create_run_inputs(variant, video) | {"model_kind": "ordinary"}
        corrected = sample_latent(
            execute_node("DCWApply", model=variant, schedule=constant_schedule), video
        )
        calibrated = execute_node(
            "DCWApply", model=model, schedule=execute_node("DCWCalibrate", **inputs)
        )
        return (
            corrected,
            sample_latent(calibrated, video),
            get_node_outputs("DCWBiasProbe", **inputs)[1],
        )

    actual, expected = run_nodes(windows), run_nodes(model)
    torch.testing.assert_close(actual[:2], expected[:2], atol=1e-3, rtol=0)
    assert actual[2] == expected[2]


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("name", ["euler", "euler_ancestral", "dpmpp_2m", "uni_pc"])
def test_default_schedule_preserves_values_outside_the_mask(model, image_latent, name, soft):
    masked = {**image_latent, "noise_mask": create_mask(soft)}
    baseline, actual = (
        sample_latent(variant, masked, name) for variant in (model, apply_dcw(model))
    )
    assert torch.equal(actual[..., :5], baseline[..., :5])
    assert is_changed(actual, baseline)


RELEASED = {}
for path in (ROOT / "tests/fixtures").glob("latents_v*.safetensors"):
    with safe_open(path, "pt") as file:
        RELEASED |= {name: (text, file.get_tensor(name)) for name, text in file.metadata().items()}


@pytest.mark.parametrize("name", sorted(RELEASED))
def test_stored_schedules_reproduce_their_latents(name):
    """A table of version 3 adds to the controller, so other weights need a migration."""
    (kind, _, *sampler), (text, expected) = name.split(), RELEASED[name]
    model = create_mixture_model(flow=kind == "flow", shape=(4, 16, 16), component_count=4)
    patched = execute_node(
        "DCWApply", model=model, schedule=execute_node("DCWScheduleTable", table=text)
    )
    actual, baseline = (
        sample_latent(variant, {"samples": 0 * expected}, *sampler) for variant in (patched, model)
    )
    assert_exact(actual, expected, baseline)
