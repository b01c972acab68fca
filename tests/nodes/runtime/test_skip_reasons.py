from itertools import pairwise

import pytest
import torch
from node_helpers import conditioning_set_values

from devtools.comfyui import execute_node, import_package_module
from devtools.denoisers import create_model_from_denoiser
from devtools.mixture import Unscaled, create_mixture_model
from devtools.runs import (
    create_run_inputs,
    get_context,
    run_ksampler,
    sample_latent,
    sample_reference_solution,
)
from devtools.tiny_models import create_prompts, create_tiny_model
from support.assertions import is_changed
from support.metrics import compute_median_snr

get_distilled_model_reason = import_package_module(
    "nodes.runtime.skip_reasons"
).get_distilled_model_reason


@pytest.mark.parametrize(
    ("steps", "cfg", "kind", "is_corrected", "expected_text"),
    [
        (4, 1.0, "auto", False, "set model_kind to ordinary"),
        (12, 1.0, "auto", False, "set model_kind to ordinary"),
        (16, 1.0, "auto", True, "Corrected"),
        (4, 2.5, "auto", True, "Corrected"),
        (4, 1.0, "ordinary", True, "Corrected"),
        (1, 7.0, "ordinary", False, "two steps"),
        (20, 7.0, "distilled", False, "distilled"),
    ],
)
def test_every_node_applies_the_distillation_guard(
    model, latent, get_statuses, steps, cfg, kind, is_corrected, expected_text
):
    run, options = {"steps": steps, "cfg": cfg}, {"model_kind": kind}
    wrapped = execute_node("DCWSampler", sampler=execute_node("KSamplerSelect"), **options)
    baseline = sample_latent(model, latent, **run)
    for result in (
        sample_latent(execute_node("DCWApply", model=model, **options), latent, **run),
        sample_latent(model, latent, wrapped, **run),
        run_ksampler(model, latent, "DCWKSampler", **run, **options)["samples"],
        run_ksampler(model, latent, "DCWKSamplerAdvanced", **run, **options)["samples"],
    ):
        assert is_changed(result, baseline) == is_corrected
    assert [("Skipped" in status) for status in get_statuses()] == [not is_corrected] * 4
    assert [(expected_text in status) for status in get_statuses()] == [True] * 4


@pytest.mark.parametrize("kind", ["auto", "ordinary"])
def test_autoregressive_video_is_skipped(get_statuses, kind):
    sampler = pytest.importorskip("comfy_extras.nodes_ar_video").SamplerARVideo.execute(1).args[0]
    model = create_tiny_model("WAN21_CausalAR_T2V")
    baseline, result = (
        sample_latent(
            variant,
            {"samples": torch.zeros(1, 16, 3, 6, 8)},
            sampler,
            steps=4,
            prompts=create_prompts(),
        )
        for variant in (model, execute_node("DCWApply", model=model, model_kind=kind))
    )
    assert torch.equal(result, baseline)
    assert "Skipped" in get_statuses()[-1]


@pytest.mark.parametrize("steps", [4, 8])
def test_ideal_distilled_model_is_skipped_and_degraded_if_forced(latent, steps):
    teacher = create_mixture_model(flow=True, shape=(4, 16, 16), component_count=4)
    mixture, run = (
        teacher.model.diffusion_model.network,
        create_run_inputs(teacher, latent, steps=steps),
    )
    sigmas = run["sigmas"]

    def denoise(x, _, sigma, context):
        """The prediction with which one Euler step lands where 50 of the teacher's do."""
        end, levels = x, torch.linspace(sigma.max(), sigmas[sigmas < sigma.max()][0], 51)
        for start, stop in pairwise(levels):
            end = end.lerp(mixture(end, 1 - start, start, context), 1 - stop / start)
        return x.lerp(end, 1 / (1 - levels[-1] / sigma))

    student = create_model_from_denoiser(mixture, denoise, "FLOW", Unscaled, shift=3.16)
    baseline, result, forced = (
        sample_latent(variant, latent, sigmas=sigmas)
        for variant in (
            student,
            execute_node("DCWApply", model=student),
            execute_node("DCWApply", model=student, model_kind="ordinary"),
        )
    )
    assert torch.equal(result, baseline)
    reference = sample_reference_solution(run)
    assert compute_median_snr(forced, reference) < compute_median_snr(baseline, reference) - 10


@pytest.mark.parametrize("scheduler", ["simple", "normal"])
@pytest.mark.parametrize(("steps", "is_corrected"), [(20, True), (12, False), (8, False)])
def test_stage_is_classified_by_the_total_step_count(model, latent, scheduler, steps, is_corrected):
    run = {"steps": steps, "scheduler": scheduler}
    first = run | {"end_at_step": steps // 2, "return_with_leftover_noise": "enable"}
    second = run | {"start_at_step": steps // 2, "add_noise": "disable"}
    for stage in (first, second):
        baseline = run_ksampler(model, latent, "KSamplerAdvanced", **stage)
        result = run_ksampler(model, latent, "DCWKSamplerAdvanced", **stage)
        assert is_changed(result["samples"], baseline["samples"]) == is_corrected
        latent = baseline


@pytest.mark.parametrize(
    ("node_id", "inputs"),
    [
        ("KSampler", {"steps": 8, "denoise": 0.2}),
        ("KSamplerAdvanced", {"steps": 40, "start_at_step": 32}),
    ],
)
def test_img2img_is_classified_by_its_own_steps(model, latent, node_id, inputs):
    baseline = run_ksampler(model, latent, node_id, **inputs)
    result = run_ksampler(model, latent, f"DCW{node_id}", **inputs)
    assert torch.equal(result["samples"], baseline["samples"])


def test_connected_schedule_overrides_the_guard(model, latent):
    options = {"schedule": execute_node("DCWScheduleVariance"), "model_kind": "distilled"}
    result = sample_latent(execute_node("DCWApply", model=model, **options), latent, steps=4)
    assert is_changed(result, sample_latent(model, latent, steps=4))


@pytest.mark.parametrize(("name", "is_skipped"), [("z_image_turbo", True), ("z_image", False)])
def test_guard_detects_distillation_from_the_file_name(model, latent, name, is_skipped):
    loaded = model.clone()
    loaded.cached_patcher_init = (None, (f"C:\\turbo\\{name}.safetensors", {}))
    context = get_context(create_run_inputs(loaded, latent, steps=20))
    assert context.files.models == [f"{name}.safetensors"]
    assert (get_distilled_model_reason(context, "auto") is not None) == is_skipped


def test_guard_detects_lcm_model_sampling(latent):
    model = execute_node("ModelSamplingDiscrete", model=create_tiny_model("SD15"), sampling="lcm")
    context = get_context(create_run_inputs(model, latent, steps=20, cfg=3.0))
    assert "ModelSamplingDiscreteDistilled" in get_distilled_model_reason(context, "auto")


@pytest.mark.parametrize(
    ("architecture", "values", "steps", "is_skipped"),
    [
        ("Flux", {"guidance": 3.5}, 12, False),
        ("Flux", {}, 12, False),
        ("Flux", {"guidance": 3.5}, 8, True),
        ("Flux", {"guidance": 1.0}, 12, True),
        ("Flux", {"guidance": None}, 12, True),
        ("SD15", {"guidance": 3.5}, 12, True),
    ],
)
def test_guard_counts_embedded_guidance_only_if_the_model_supports_it(
    latent, architecture, values, steps, is_skipped
):
    positive, negative = create_prompts()
    prompts = (conditioning_set_values(positive, values), negative)
    inputs = create_run_inputs(
        create_tiny_model(architecture), latent, steps=steps, prompts=prompts
    )
    assert (get_distilled_model_reason(get_context(inputs), "auto") is not None) == is_skipped


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"cfg": [7, 7, 6.0, 5, 1, 1]}, 5),
        ({"cfg": [6.0, 1, 1, 1, 1, 1]}, 1),
        ({"cfg": 6.0, "start_percent": 0.0, "end_percent": 0.1}, 1),
        ({"cfg": 6.0, "start_percent": 0.0, "end_percent": 0.8}, 6),
        ({"from_cfg": 6.5, "to_cfg": 1.0, "cfg_sigmas": {}}, 6.5),
    ],
)
def test_scheduled_cfg_is_read_as_its_typical_scale(model, latent, attributes, expected):
    inputs = create_run_inputs(model, latent)
    vars(inputs["guider"]).update(attributes)
    context = get_context(inputs)
    assert context.conditions.guidance == expected
    assert (get_distilled_model_reason(context, "auto") is not None) == (expected == 1)
