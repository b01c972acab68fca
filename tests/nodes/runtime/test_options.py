"""The default and the adaptive schedule, measured against a mixture's reference solution."""

import functools
from itertools import pairwise

import comfy.samplers
import pytest
import torch

from devtools.comfyui import execute_node, import_package_module
from devtools.denoisers import create_conditioning, create_gaussian_model
from devtools.mixture import create_mixture_model
from devtools.runs import (
    apply_dcw,
    create_run_inputs,
    get_context,
    sample_latent,
    sample_reference_solution,
)
from support.assertions import is_changed
from support.metrics import compute_median_snr, compute_rms_error
from support.oracle import assert_exact

LATENT = {"samples": torch.zeros(9, 4, 32, 32)}
SKIP_REASONS = {
    "heun": "several times",
    "lcm": "new noise",
    "dpm_fast": "its own steps",
    "dpm_adaptive": "its own steps",
    **{name: "CFG++" for name in comfy.samplers.SAMPLER_NAMES if name.endswith("_pp")},
}
CORRECTED = (
    *("euler", "ddim", "dpmpp_2m", "res_multistep", "uni_pc", "ipndm", "deis", "lms"),
    *("euler_ancestral", "er_sde", "dpmpp_2m_sde", "dpmpp_3m_sde"),
)


def sample_with_references(model, latent=LATENT, *args, schedule=None, **options):
    """The baseline, the corrected result and the reference solution."""
    runs = (
        sample_latent(candidate, latent, *args, seed=31, **options)
        for candidate in (model, apply_dcw(model, schedule=schedule))
    )
    inputs = create_run_inputs(model, latent, *args, **options)
    return *runs, sample_reference_solution(inputs, seed=31, call_count=120)


def measure_gain(*args, **options):
    baseline, actual, reference = sample_with_references(*args, **options)
    return compute_median_snr(actual, reference) - compute_median_snr(baseline, reference)


@pytest.mark.parametrize("cfg", [1, 4, 7])
@pytest.mark.parametrize("flow", [False, True])
def test_default_improves_euler_at_each_step_count(flow, cfg):
    gains = [
        measure_gain(create_mixture_model(flow), steps=steps, cfg=cfg) for steps in (6, 10, 30)
    ]
    assert [gain > 2 for gain in gains] == [True] * 3, gains


@pytest.mark.parametrize("name", ["dpmpp_2m", "res_multistep", "ipndm", "deis", "uni_pc"])
def test_default_improves_higher_order_samplers_on_a_flow_model(name):
    assert measure_gain(create_mixture_model(flow=True), LATENT, name, steps=8) > 0.5


@pytest.mark.parametrize(
    ("name", "scheduler", "steps", "cfg"),
    [
        ("euler", "beta", 8, 7),
        ("euler", "beta", 14, 10),
        ("euler", "karras", 10, 10),
        pytest.param(
            "dpmpp_2m",
            "karras",
            10,
            10,
            marks=pytest.mark.xfail(
                reason="dpmpp_2m's second step cancels the first one's overshoot.",
                strict=True,
            ),
        ),
    ],
)
def test_default_does_not_degrade_runs_with_high_guidance(name, scheduler, steps, cfg):
    assert (
        measure_gain(
            create_mixture_model(), LATENT, name, scheduler=scheduler, steps=steps, cfg=cfg
        )
        > -0.5
    )


@pytest.mark.parametrize("momentum", [-0.5, -0.75])
def test_guidance_momentum_is_not_extrapolated(momentum):
    model = execute_node(
        "APG", model=create_mixture_model(), eta=0.0, norm_threshold=15.0, momentum=momentum
    )
    assert measure_gain(model, steps=15, cfg=8.0) > 0


def test_prompt_that_starts_halfway_is_not_extrapolated():
    early, late = (
        execute_node(
            "ConditioningSetTimestepRange",
            conditioning=create_conditioning(value),
            start=start,
            end=end,
        )
        for value, start, end in ((0, 0.0, 0.5), (1, 0.5, 1.0))
    )
    assert (
        measure_gain(
            create_mixture_model(),
            steps=10,
            cfg=7.0,
            prompts=(early + late, create_conditioning(0)),
        )
        > -1
    )


@pytest.mark.parametrize("name", ["dpmpp_2m", "res_multistep", "ipndm", "deis", "uni_pc"])
def test_corrected_deterministic_samplers_match_corrected_euler(model, latent, name):
    steered, expected = (
        sample_latent(apply_dcw(model), latent, variant, cfg=4.0) for variant in (name, "euler")
    )
    assert compute_median_snr(steered, expected) > 35


def test_corrected_sde_samplers_match_regardless_of_their_order(model, latent):
    results = [
        sample_latent(apply_dcw(model), latent, name) for name in ("dpmpp_2m_sde", "dpmpp_3m_sde")
    ]
    assert compute_median_snr(*results) > 50


@pytest.mark.parametrize("name", ["euler", "ipndm", "lms", "euler_ancestral", "dpmpp_2m_sde"])
def test_dry_run_measures_the_noise_retention_of_each_step(name):
    context = get_context(create_run_inputs(create_mixture_model(), LATENT, name))
    build_sampler = import_package_module("nodes.runtime.dry_run").create_dry_run_sampler
    profile = import_package_module("dcw_core.dry_run").profile_sampler(
        build_sampler(context.guider, context.sampler), context.sigmas, context.conditions
    )
    eta = name in ("euler_ancestral", "dpmpp_2m_sde")
    expected = [(after / before) ** eta for before, after in pairwise(context.sigmas[:-1])]
    assert profile.noise_retention == pytest.approx([*expected, 1], rel=1e-4)


@pytest.mark.parametrize("name", ["euler_ancestral", "er_sde", "dpmpp_2m_sde"])
def test_default_reduces_the_band_rms_error_of_stochastic_samplers(name):
    baseline, actual, reference = sample_with_references(
        create_mixture_model(flow=True), LATENT, name, steps=8
    )
    assert compute_rms_error(actual, reference) < 0.85 * compute_rms_error(baseline, reference)


@pytest.mark.parametrize("flow", [False, True])
def test_default_improves_guided_euler_ancestral_with_a_short_final_step(flow):
    run = {"scheduler": "normal", "steps": 20, "cfg": 5}
    # With one component per prompt, fresh noise cannot move an image to another mode.
    assert (
        measure_gain(
            create_mixture_model(flow, component_count=4), LATENT, "euler_ancestral", **run
        )
        > 0.3
    )


@pytest.mark.parametrize("name", comfy.samplers.SAMPLER_NAMES)
def test_status_is_consistent_with_the_result_for_every_built_in_sampler(
    model, latent, record_calls, get_statuses, name
):
    recording_model, call_sigmas = record_calls(model)
    baseline = sample_latent(recording_model, latent, name)
    baseline_calls, actual = (
        call_sigmas.copy(),
        sample_latent(apply_dcw(recording_model), latent, name),
    )
    (status,) = get_statuses()
    assert baseline_calls
    assert call_sigmas == 2 * baseline_calls
    assert ("Corrected" in status) == is_changed(actual, baseline)


@pytest.mark.parametrize(
    ("name", "expected_text"), [*SKIP_REASONS.items(), *((name, "Corrected") for name in CORRECTED)]
)
def test_status_reports_the_correction_or_the_skip_reason(
    model, latent, get_statuses, name, expected_text
):
    sample_latent(apply_dcw(model), latent, name)
    (status,) = get_statuses()
    assert expected_text in status


@pytest.mark.parametrize("schedule_node", [None, "DCWScheduleVariance", "DCWScheduleConstant"])
@pytest.mark.parametrize("denoise", [0.3, 0.6])
def test_correction_improves_img2img_with_zero_terminal_snr(schedule_node, denoise):
    model = execute_node(
        "ModelSamplingDiscrete", model=create_mixture_model(), sampling="v_prediction", zsnr=True
    )
    image_latent = {"samples": sample_latent(create_mixture_model(), LATENT, steps=20, seed=3)}
    sigmas = execute_node(
        "BasicScheduler", model=model, scheduler="simple", steps=10, denoise=denoise
    )
    assert (
        measure_gain(
            model,
            image_latent,
            "euler",
            sigmas,
            schedule=schedule_node and execute_node(schedule_node),
        )
        > 0
    )


def test_wrapper_named_as_a_built_in_sampler_is_profiled_separately(model, latent, get_statuses):
    euler = comfy.samplers.sampler_object("euler").sampler_function

    @functools.wraps(euler)
    def skip_first_step(model, x, sigmas, **options):
        return euler(model, x, sigmas[1:], **options)

    for sampler in ("euler", comfy.samplers.KSAMPLER(skip_first_step)):
        sample_latent(apply_dcw(model), latent, sampler)
    assert [status.split()[1] for status in get_statuses()] == ["Corrected", "Skipped:"]


@pytest.mark.parametrize(
    ("flow", "sampler", "sigmas"),
    [
        (False, comfy.samplers.ksampler("euler", {"s_churn": 3.0}), None),
        (True, "euler", torch.tensor([1, 0.8, 0.5, 0.7, 0.5, 0.2, 0])),
    ],
    ids=["churn", "restart"],
)
def test_default_skips_runs_with_churn_or_restarts(latent, flow, sampler, sigmas):
    model, runs = create_gaussian_model("FLOW" if flow else "EPS"), []
    for variant in (model, apply_dcw(model)):
        torch.manual_seed(0)
        runs.append(sample_latent(variant, latent, sampler, sigmas))
    assert torch.equal(*runs)


def test_status_of_a_long_run_suggests_no_change(model, latent, get_statuses):
    corrected, baseline = (
        sample_latent(variant, latent, steps=300) for variant in (apply_dcw(model), model)
    )
    assert compute_median_snr(corrected, baseline) > 30
    assert get_statuses()[-1].startswith("DCW: Corrected 300 of 300 steps")
    assert "try" not in get_statuses()[-1].lower()


def test_adaptive_form_with_a_late_start_increases_the_rms():
    model = create_gaussian_model(beta_schedule="sqrt_linear", linear_start=1e-4, linear_end=0.02)
    late = execute_node("DCWScheduleVariance", start_percent=0.3)
    baseline, actual, _ = sample_with_references(model, schedule=late, steps=10)
    assert actual.std() > baseline.std()


def test_table_for_another_run_falls_back_to_the_default_and_its_guard(model, latent, get_statuses):
    context = get_context(create_run_inputs(model, latent, "euler_ancestral", steps=12))
    table = import_package_module("dcw_core").Table(
        times=[context.conditions.get_flow_time(sigma) for sigma in context.sigmas[:-1]],
        lambdas=[[0.1, 0.1]] * 11,
        sampler_name="euler_ancestral",
        sampler_options="",
        cfg=1.0,
    )
    patched, default = (
        execute_node("DCWApply", model=model, schedule=variant) for variant in (table, None)
    )
    other_eta = comfy.samplers.ksampler("euler_ancestral", {"eta": 0.5})
    for sampler, steps in (("euler", 12), (other_eta, 12), ("euler_ancestral", 11)):
        actual = sample_latent(patched, latent, sampler, steps=steps)
        assert "12 steps, CFG 1" in get_statuses()[-1]
        assert "is for another sampler or other steps" in get_statuses()[-1]
        assert torch.equal(actual, sample_latent(default, latent, sampler, steps=steps))
    assert torch.equal(
        sample_latent(patched, latent, steps=4), sample_latent(model, latent, steps=4)
    )


def test_status_reports_an_unchanged_result(model, image_latent, get_statuses):
    sample_latent(apply_dcw(model), {**image_latent, "noise_mask": torch.zeros(16, 16)})
    assert "Changed nothing" in get_statuses()[-1]


def test_status_reports_a_nan_result(model, latent, get_statuses):
    broken = apply_dcw(model)
    broken.set_model_unet_function_wrapper(lambda _, args: args["input"] * torch.nan)
    sample_latent(broken, latent)
    assert "The run gave NaN" in get_statuses()[-1]


def test_float64_sigmas_get_the_same_correction(latent):
    model = create_gaussian_model("FLOW")
    sigmas = torch.tensor([0.99, 0.8, 0.6, 0.3, 0.0], dtype=torch.float64)
    actual, expected = (
        sample_latent(apply_dcw(model), latent, sigmas=variant)
        for variant in (sigmas, sigmas.float())
    )
    assert_exact(actual, expected, sample_latent(model, latent, sigmas=sigmas))


def test_default_skips_non_denoising_models_and_restarted_uni_pc(model, latent, get_statuses):
    restart = torch.tensor([0.9, 0.7, 0.4, 0.6, 0.5, 0.3, 0.1])
    for variant, *run in ((create_gaussian_model("IMG_TO_IMG"),), (model, "uni_pc", restart)):
        actual, baseline = (
            sample_latent(candidate, latent, *run) for candidate in (apply_dcw(variant), variant)
        )
        torch.testing.assert_close(actual, baseline, rtol=0, atol=0)
        assert "Skipped" in get_statuses()[-1]


@pytest.mark.parametrize("last_sigma", [0.0005, 0.001])
@pytest.mark.parametrize("name", ["uni_pc", "sa_solver"])
def test_predictor_corrector_run_that_ends_near_zero_is_corrected(
    latent, get_statuses, name, last_sigma
):
    sigmas = torch.tensor([14.0, 4.0, 1.5, 0.5, 0.1, last_sigma])
    sample_latent(apply_dcw(create_gaussian_model()), latent, name, sigmas)
    assert "Corrected 5 of 5 steps" in get_statuses()[-1]


@pytest.mark.parametrize("strength", [1.0, 0.001])
@pytest.mark.parametrize(("steps", "is_negligible"), [(6, False), (600, True)])
def test_need_for_a_correction_is_independent_of_strength(
    latent, get_statuses, strength, steps, is_negligible
):
    sample_latent(apply_dcw(create_gaussian_model(), strength=strength), latent, steps=steps)
    assert ("hardly needs" in get_statuses()[-1]) == is_negligible


@pytest.mark.parametrize(
    ("name", "steps", "ending"),
    [
        ("heun", 2, "several times a step. Choose another sampler, such as euler."),
        ("euler", 1001, "more than 1000 steps."),
    ],
)
def test_skip_reason_holds_at_extreme_step_counts(get_statuses, name, steps, ending):
    latent = {"samples": torch.zeros(1, 4, 4, 4)}
    sample_latent(apply_dcw(create_gaussian_model()), latent, name, steps=steps, scheduler="karras")
    assert get_statuses()[-1].endswith(ending)


def test_models_with_different_shifts_do_not_share_a_dry_run():
    sigmas, retentions = torch.linspace(0.95, 0, 11), []
    for shift in (1.0, 8.0):
        model = execute_node("ModelSamplingSD3", model=create_gaussian_model("FLOW"), shift=shift)
        context = get_context(create_run_inputs(model, LATENT, "sa_solver", sigmas))
        retentions.append(context.profile_sampler().noise_retention)
    assert retentions[0] != pytest.approx(retentions[1], abs=0.01)
