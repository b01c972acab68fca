"""enable_dcw and disable_dcw, on real pipeline classes with tiny random networks."""

import copy
import subprocess
import sys

import diffusers
import pytest
import torch

from dcw_core import Constant
from dcw_core.diffusers import disable_dcw, enable_dcw
from devtools.comfyui import ROOT
from devtools.pipelines import SCHEDULERS, WIDTH, create_pipeline, create_scheduler, run_pipeline
from support.assertions import is_changed

DIFFUSION_SCHEDULERS = [name for name in SCHEDULERS if not name.startswith("flow")]
FLOW_SCHEDULERS = [name for name in SCHEDULERS if name.startswith("flow")]
NO_NEGATIVE = {"negative_prompt_embeds": None, "negative_pooled_prompt_embeds": None}
ZERO_SNR = {"rescale_betas_zero_snr": True}


def create_task_arguments(task):
    image = torch.rand(1, 3, 16, 24, generator=torch.Generator().manual_seed(1))
    mask = torch.zeros(1, 1, 16, 24)
    mask[..., 12:] = 1
    img2img = {"image": image, "strength": 0.8}
    return {"": {}, "Img2Img": img2img, "Inpaint": img2img | {"mask_image": mask}}[task]


@pytest.mark.parametrize(
    ("family", "scheduler", "task"),
    [
        *((family, name, "") for family in ("sd", "sdxl") for name in DIFFUSION_SCHEDULERS),
        *((family, name, "") for family in ("flux", "wan") for name in FLOW_SCHEDULERS),
        *(
            (family, name, task)
            for family, name in [("sd", "ddim"), ("sdxl", "uni_pc"), ("flux", "flow_euler")]
            for task in ("Img2Img", "Inpaint")
        ),
    ],
)
def test_enabling_corrects_and_disabling_restores_the_result(family, scheduler, task, caplog):
    # FluxPipeline passes `mu`, which DPM++ accepts only with dynamic shifting.
    config = {"use_dynamic_shifting": True} if family == "flux" else {}
    pipeline = create_pipeline(family, scheduler, task, **config)
    arguments = create_task_arguments(task)
    baseline = run_pipeline(pipeline, 5, **arguments)
    enable_dcw(pipeline)
    corrected = run_pipeline(pipeline, 5, **arguments)
    disable_dcw(pipeline)
    assert "Skipped" not in caplog.text
    assert corrected.isfinite().all()
    assert not torch.allclose(corrected, baseline, rtol=1e-3)
    assert torch.equal(run_pipeline(pipeline, 5, **arguments), baseline)


@pytest.mark.parametrize(
    ("scheduler", "config"),
    [
        ("ddim", {"timestep_spacing": "linspace"}),
        ("ddim", {"steps_offset": 0}),
        ("dpmpp_2m", {"use_karras_sigmas": True, "final_sigmas_type": "sigma_min"}),
        ("dpmpp_2m", {"prediction_type": "sample"}),
        *(
            (name, {"prediction_type": "v_prediction", "timestep_spacing": "trailing", **ZERO_SNR})
            for name in ("ddim", "euler_ancestral")
        ),
    ],
    ids=str,
)
def test_uncommon_configurations_are_corrected(scheduler, config, caplog):
    caplog.set_level("INFO", "dcw-sampling")
    pipeline = create_pipeline("sd", scheduler, **config)
    enable_dcw(pipeline)
    assert run_pipeline(pipeline, 6).isfinite().all()
    assert caplog.messages == ["DCW: Correcting with the default schedule."]


def test_bfloat16_pipeline_keeps_its_dtype():
    pipeline = create_pipeline("flux", "flow_euler")
    pipeline.transformer = copy.deepcopy(pipeline.transformer).bfloat16()
    prompt, pooled = torch.ones(1, 4, WIDTH).bfloat16(), torch.ones(1, WIDTH).bfloat16()
    arguments = {"prompt_embeds": prompt, "pooled_prompt_embeds": pooled, **NO_NEGATIVE}
    baseline = run_pipeline(pipeline, **arguments)
    enable_dcw(pipeline)
    result = run_pipeline(pipeline, **arguments)
    assert result.dtype == torch.bfloat16
    assert 0 < (result - baseline).norm() < baseline.norm()


@pytest.mark.parametrize(("family", "scheduler"), [("sd", "uni_pc"), ("flux", "flow_euler")])
def test_each_pipeline_call_starts_without_state(family, scheduler):
    def interrupt(_, index, *__):
        if index == 2:
            raise KeyboardInterrupt
        return {}

    pipeline = create_pipeline(family, scheduler)
    enable_dcw(pipeline)
    expected = run_pipeline(pipeline, 4)
    run_pipeline(pipeline, 3, height=8, width=16)
    assert torch.equal(run_pipeline(pipeline, 4), expected)
    with pytest.raises(KeyboardInterrupt):
        run_pipeline(pipeline, 4, callback_on_step_end=interrupt)
    assert "step" not in vars(pipeline.scheduler)
    assert torch.equal(run_pipeline(pipeline, 4), expected)


def test_replaced_scheduler_is_corrected_or_reported_as_unsupported(caplog):
    pipeline, other = create_pipeline("sd", "euler"), create_pipeline("sd", "euler_ancestral")
    enable_dcw(pipeline)
    enable_dcw(other)
    run_pipeline(pipeline, 4)
    pipeline.scheduler = create_scheduler("euler_ancestral")
    assert torch.equal(run_pipeline(pipeline, 4), run_pipeline(other, 4))
    disable_dcw(other)
    pipeline.scheduler = other.scheduler = diffusers.HeunDiscreteScheduler()
    assert torch.equal(run_pipeline(pipeline, 2), run_pipeline(other, 2))
    assert "Skipped: HeunDiscreteScheduler is not supported" in caplog.text


def test_enable_dcw_replaces_earlier_options_and_does_not_modify_a_shared_scheduler():
    pipeline, other = create_pipeline("sd", "euler"), create_pipeline("sd", "euler")
    other.scheduler = pipeline.scheduler
    baseline = run_pipeline(pipeline, 3)
    enable_dcw(pipeline)
    expected = run_pipeline(pipeline, 3)
    enable_dcw(pipeline)
    assert torch.equal(run_pipeline(copy.deepcopy(pipeline), 3), expected)
    assert torch.equal(run_pipeline(other, 3), baseline)
    assert pipeline.to_json_string() == other.to_json_string()
    enable_dcw(pipeline, strength=0)
    assert torch.equal(run_pipeline(pipeline, 3), baseline)
    assert type(pipeline) is diffusers.StableDiffusionPipeline


@pytest.mark.parametrize(
    ("scheduler", "options", "message"),
    [
        (diffusers.PNDMScheduler(), {}, "PNDMScheduler is not supported"),
        (diffusers.DDIMScheduler(), {}, "DDIMScheduler is supported only with clip_sample=False"),
        (create_scheduler("uni_pc", thresholding=True), {}, "thresholding=False"),
        (create_scheduler("euler"), {"model_kind": "turbo"}, "model_kind must be one of"),
        (create_scheduler("euler"), {"strength": float("nan")}, "strength must be a finite"),
        (create_scheduler("euler"), {"schedule": "default"}, "schedule must be a Schedule"),
    ],
)
def test_invalid_arguments_are_rejected_when_enabling(scheduler, options, message):
    pipeline = create_pipeline("sd", "euler")
    pipeline.scheduler = scheduler
    with pytest.raises((TypeError, ValueError), match=message):
        enable_dcw(pipeline, **options)


@pytest.mark.parametrize(
    ("family", "name", "arguments", "options", "is_skipped"),
    [
        ("sd", "base", {"cfg": 1}, {}, True),
        ("sd", "base", {"cfg": 1}, {"model_kind": "ordinary"}, False),
        ("sd", "base", {"cfg": 1}, {"schedule": Constant()}, False),
        ("sd", "base", {}, {"model_kind": "distilled"}, True),
        ("sd", "stabilityai/sd-turbo", {}, {}, True),
        ("flux", "dev", {"steps": 8, **NO_NEGATIVE}, {}, True),
        ("flux", "dev", {"steps": 10, **NO_NEGATIVE}, {}, False),
    ],
    ids=str,
)
def test_distilled_run_is_skipped_with_one_log_line(
    family, name, arguments, options, is_skipped, caplog
):
    pipeline = create_pipeline(family, "flow_euler" if family == "flux" else "euler")
    pipeline.register_to_config(_name_or_path=name)
    arguments = {"steps": 4} | arguments
    baseline = run_pipeline(pipeline, **arguments)
    enable_dcw(pipeline, **options)
    assert is_changed(run_pipeline(pipeline, **arguments), baseline) != is_skipped
    assert sum("distilled" in message for message in caplog.messages) == is_skipped


def test_scheduler_without_noise_retention_is_skipped(caplog):
    pipeline = create_pipeline("wan", "flow_euler", stochastic_sampling=True)
    enable_dcw(pipeline)
    run_pipeline(pipeline, 4)
    assert "Skipped: the sampler starts each step from new noise" in caplog.text


def test_pipeline_that_repeats_steps_is_rejected():
    pipeline = create_pipeline("sd", "ddim")
    enable_dcw(pipeline)

    def repeat_step(pipeline, _, timestep, tensors):
        pipeline.scheduler.step(tensors["latents"], timestep, tensors["latents"])

    with pytest.raises(RuntimeError, match="does not take each scheduler step once"):
        run_pipeline(pipeline, 4, callback_on_step_end=repeat_step)


def test_importing_dcw_core_does_not_import_diffusers():
    script = "import sys, dcw_core.diffusers; assert 'diffusers' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
