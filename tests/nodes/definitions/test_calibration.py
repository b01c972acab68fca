import random
import re
from dataclasses import replace
from itertools import count

import comfy.model_management
import comfy.utils
import pytest
import torch
from comfy.nested_tensor import NestedTensor

from devtools.comfyui import ROOT, execute_node, get_node_outputs, import_package_module
from devtools.denoisers import create_gaussian_model
from devtools.mixture import create_mixture_model
from devtools.runs import create_run_inputs, sample_latent, sample_reference_solution
from devtools.tiny_models import StubVae, create_tiny_model

LATENT = {"samples": torch.zeros(4, 4, 16, 16)}


def calibrate(model, latent=LATENT, *args, method="fit", seed=0, samples=1, **options):
    inputs = create_run_inputs(model, latent, *args, **options)
    return get_node_outputs(
        "DCWCalibrate", **inputs, method=method, seed=seed, samples=samples, model_kind="ordinary"
    )


def parse_snrs(report):
    return [float(number) for number in re.findall(r": (\S+) dB$", report, re.MULTILINE)]


def measure_snr(model, schedule, latent, seed, **options):
    reference = sample_reference_solution(
        create_run_inputs(model, latent, **options), seed=seed, call_count=100
    )
    patched = execute_node("DCWApply", model=model, schedule=schedule, model_kind="ordinary")
    errors = (
        (sample_latent(patched, latent, seed=seed, **options) - reference).square().mean((1, 2, 3))
    )
    return float(10 * (reference.square().mean((1, 2, 3)) / errors).log10().mean())


@pytest.mark.parametrize("seed", range(8))
def test_reported_gain_matches_the_held_out_gain(model, seed):
    """Also where the result is the default, whose gain is 0."""
    generator = random.Random(seed)
    options = {"steps": generator.randint(4, 10), "cfg": generator.choice([1.0, 4.0, 8.0])}
    options["sampler"] = generator.choice(["euler", "dpmpp_2m", "euler_ancestral"])
    schedule = calibrate(model, {"samples": torch.zeros(32, 4, 16, 16)}, seed=seed, **options)[0]
    latent = {"samples": torch.zeros(64, 4, 16, 16)}
    calibrated, default = (measure_snr(model, s, latent, 77, **options) for s in (schedule, None))
    assert calibrated - default > -0.5
    assert getattr(schedule, "gain", 0.0) == pytest.approx(calibrated - default, abs=1.5)


def test_overfitted_result_is_discarded():
    """The model's output is scaled in opposite ways under the two seeds."""
    model = create_gaussian_model()

    def scale_by_seed(executor, x, sigma, model_options, seed):
        is_reference = len(model_options["transformer_options"]["sample_sigmas"]) > 7
        return executor(x, sigma, model_options, seed) * (1 + is_reference * (0.1, -0.1)[seed > 0])

    model.add_wrapper_with_key("predict_noise", "test", scale_by_seed)
    schedule, _, report, _ = calibrate(model)
    default, fitted = parse_snrs(report)
    assert (schedule.kind, fitted < default - 3) == ("default", True)
    assert report.startswith("Calibration found nothing better than the default.")


def test_two_stage_search_outperforms_the_paper_defaults_on_other_noise():
    model, options = create_mixture_model(flow=True), {"steps": 6, "cfg": 4.0}
    latent = {"samples": torch.zeros(8, 4, 32, 32)}
    schedule = calibrate(model, latent, method="two-stage", **options)[0]
    searched, initial = (
        measure_snr(model, variance, latent, 77, **options)
        for variance in (schedule, execute_node("DCWScheduleVariance"))
    )
    assert (schedule.kind, searched > initial) == ("variance", True)


def test_calibration_is_deterministic_and_ignores_upstream_dcw_nodes(model, constant_schedule):
    schedule, image, report, table = calibrate(model, LATENT, "euler_ancestral")
    sampler = execute_node("KSamplerSelect", sampler_name="euler_ancestral")
    wrapped = execute_node("DCWSampler", sampler=sampler, schedule=constant_schedule)
    repeated = calibrate(execute_node("DCWApply", model=model, strength=3.0), LATENT, wrapped)
    assert repeated[2:] == (report, table)
    assert execute_node("DCWScheduleTable", table=table) == schedule
    assert (image.ndim, image.shape[-1]) == (4, 3)
    assert calibrate(model, LATENT, "euler_ancestral", seed=1)[2] != report


def test_reported_low_and_high_reproduce_the_schedule(model):
    schedule, _, report, _ = calibrate(model, method="two-stage")
    low, high = map(float, re.search(r"low (\S+) and high (\S+)\.$", report).groups())
    entered = execute_node("DCWScheduleVariance", low=low, high=high)
    assert replace(schedule, family="") == entered


@pytest.mark.parametrize(
    ("latent_format", "latent"),
    [
        ("Wan21", {"samples": torch.zeros(1, 16, 3, 9, 8)}),
        ("StableAudio1", {"samples": torch.zeros(1, 64, 50)}),
        ("Hunyuan3Dv2", {"samples": torch.zeros(1, 64, 50)}),
        ("SD15", {"samples": torch.zeros(64, 4, 5, 5)}),
        ("SD15", {**LATENT, "noise_mask": torch.ones(16, 16).tril()}),
        ("SD15", {"samples": NestedTensor([torch.zeros(1, 4, 2, 8, 8), torch.zeros(1, 8, 40)])}),
    ],
)
def test_calibration_supports_video_audio_masked_and_nested_latents(latent_format, latent):
    # With more steps the default leaves nothing to fit on this model.
    report = calibrate(create_gaussian_model("FLOW", latent_format), latent, steps=3)[2]
    default, fitted = parse_snrs(report)
    assert fitted > default + 1


def test_calibration_supports_multiple_samples_and_leftover_noise():
    model = create_gaussian_model()
    sigmas = execute_node("BasicScheduler", model=model, scheduler="simple", steps=6)[:-2]
    default, fitted = parse_snrs(calibrate(model, LATENT, "euler", sigmas, samples=2)[2])
    assert fitted > default + 1


def test_calibrated_schedule_is_rejected_on_another_model_family():
    schedule = calibrate(create_gaussian_model("FLOW"), steps=3)[0]
    with pytest.raises(ValueError, match="calibrated for the model family"):
        sample_latent(
            patched := execute_node("DCWApply", model=create_gaussian_model(), schedule=schedule),
            LATENT,
        )
    assert calibrate(patched)[0].family != schedule.family


def test_models_that_share_a_latent_format_are_different_families():
    read_conditions = import_package_module("nodes.runtime.context").read_conditions
    assert (
        read_conditions(create_tiny_model("QwenImage")).family
        != read_conditions(create_tiny_model("WAN21_T2V")).family
    )


@pytest.mark.parametrize("node_id", ["DCWCalibrate", "DCWBiasProbe", "DCWCompare"])
def test_nodes_report_progress_and_can_be_interrupted(model, monkeypatch, node_id):
    recorded = []
    monkeypatch.setattr(
        comfy.utils, "PROGRESS_BAR_HOOK", lambda *progress, **_: recorded.append(progress[:2])
    )
    inputs = create_run_inputs(model, LATENT, cfg=3.0) | (
        {"vae": StubVae()} if node_id == "DCWCompare" else {}
    )
    get_node_outputs(node_id, **inputs)
    assert [done for done, _ in recorded] == sorted(done for done, _ in recorded)
    assert recorded[-1][0] == recorded[-1][1] >= 24

    def request_interrupt(done, *_, **__):
        comfy.model_management.interrupt_current_processing(done > 0)

    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", request_interrupt)
    monkeypatch.setattr(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0, raising=False)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        get_node_outputs(node_id, **inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"noise": 3}, "noise needs a NOISE"),
        ({"sigmas": torch.tensor([])}, "sigmas must hold"),
        ({"sampler": "euler"}, "sampler needs a SAMPLER"),
        ({"guider": None}, "guider needs a GUIDER"),
        ({"samples": 0}, "samples must be"),
        ({"method": "best"}, "method must be"),
    ],
)
def test_invalid_inputs_are_rejected_before_any_model_call(model, record_calls, change, message):
    recording_model, recorded = record_calls(model)
    with pytest.raises((TypeError, ValueError), match=message):
        get_node_outputs("DCWCalibrate", **{**create_run_inputs(recording_model, LATENT), **change})
    assert not recorded


@pytest.mark.parametrize("nan_call", [31, 35], ids=["default run", "stepwise run"])
def test_nan_during_a_fit_falls_back_to_the_default(model, nan_call):
    call_numbers, unstable = count(1), model.clone()

    def wrapper(apply_model, args):
        result = apply_model(args["input"], args["timestep"], **args["c"])
        return result * (torch.nan if next(call_numbers) == nan_call else 1)

    unstable.set_model_unet_function_wrapper(wrapper)
    inputs = create_run_inputs(unstable, LATENT, steps=4, cfg=4.0)
    assert "nothing better than the default" in get_node_outputs("DCWCalibrate", **inputs)[2]


@pytest.mark.parametrize(("method", "run_count"), [("fit", 12), ("two-stage", 30)])
@pytest.mark.parametrize(("sampler", "steps"), [("euler", 2), ("euler", 11), ("uni_pc", 3)])
def test_calibration_stays_within_its_documented_call_count(
    model, record_calls, method, run_count, sampler, steps
):
    recording_model, recorded = record_calls(model)
    sample_latent(recording_model, LATENT, sampler, steps=max(steps, 10))
    calls_per_run = len(recorded)
    recorded.clear()
    report = calibrate(recording_model, LATENT, sampler, steps=steps, method=method)[2]
    assert 0 < len(recorded) <= run_count * calls_per_run
    assert f"It took {len(recorded)} model calls" in report


@pytest.mark.parametrize(
    "path", ["web/docs/DCWAutoCalibrate.md", "web/docs/DCWCalibrate.md", "docs/calibration.md"]
)
def test_documentation_states_the_fit_cost(path):
    cost = import_package_module("nodes.calibration.calibrate").FIT_COST_TEXT
    assert cost
    assert cost in " ".join((ROOT / path).read_text(encoding="utf-8").split())


@pytest.mark.parametrize("sampler", ["euler_ancestral", "dpmpp_sde", "er_sde", "heun"])
def test_reference_solution_uses_the_sampler_noise(model, sampler):
    reference = sample_reference_solution(
        create_run_inputs(model, LATENT, sampler, steps=40), seed=5, call_count=120
    )
    same, other = (sample_latent(model, LATENT, sampler, steps=40, seed=seed) for seed in (5, 600))
    assert (same - reference).square().mean() < 0.1 * (other - reference).square().mean()


def test_later_stage_is_fitted_on_its_input_and_validated_on_another_state(model):
    sigmas = execute_node("BasicScheduler", model=model, scheduler="simple", steps=10)
    first = {"samples": sample_latent(model, LATENT, "euler", sigmas[:5])}
    inputs, recorded = create_run_inputs(model, first, "euler", sigmas[4:], cfg=3.0), []
    inputs["guider"].model_patcher = recording = model.clone()
    recording.set_model_unet_function_wrapper(
        lambda apply, args: (
            recorded.append(args["input"]) or apply(args["input"], args["timestep"], **args["c"])
        )
    )
    inputs["guider"].model_options = recording.model_options
    execute_node("SamplerCustomAdvanced", noise=execute_node("DisableNoise"), **inputs)
    execute_node("DCWCalibrate", noise=execute_node("DisableNoise"), **inputs)
    fit_start, validation_start = recorded[6], recorded[-6]
    assert torch.equal(fit_start, recorded[0])
    assert validation_start.dist(fit_start) > 0.5 * fit_start.norm()
    assert 0.9 < validation_start.std() / fit_start.std() < 1.1


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"sampler": "euler_cfg_pp"}, "CFG++"),
        ({"sampler": "lcm"}, "new noise"),
        ({"steps": 4, "cfg": 1.0}, "set model_kind to ordinary"),
        ({"sigmas": torch.tensor([0.1, 0.5, 0.9])}, "sigmas that decrease"),
    ],
)
def test_run_with_no_reference_solution_is_not_calibrated(model, record_calls, change, reason):
    recording_model, recorded = record_calls(model)
    inputs = create_run_inputs(recording_model, LATENT, **{"cfg": 3.0} | change)
    schedule, _, report, _ = get_node_outputs("DCWCalibrate", **inputs)
    assert (schedule.kind, recorded) == ("default", [])
    assert report.startswith("Not calibrated")
    assert reason in report
