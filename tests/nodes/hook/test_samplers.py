"""Every sampler in ComfyUI's list, against ComfyUI's own loop with the correction written in."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import comfy.samplers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from devtools.comfyui import execute_node, import_package_module
from devtools.denoisers import create_gaussian_model
from devtools.runs import create_run_inputs, sample_latent
from support.oracle import (
    HistoryCorrection,
    apply_constant_correction,
    apply_eq18,
    assert_exact,
    create_rewritten_sampler,
    create_stepwise_sampler,
)
from support.step_recorder import StepRecorder

hook = import_package_module("nodes.hook")
CUSTOM_GRID_SAMPLERS = ["dpm_fast", "dpm_adaptive"]
PREDICTOR_CORRECTOR = ["uni_pc", "uni_pc_bh2", "sa_solver", "sa_solver_pece"]
APPROXIMATE = [*PREDICTOR_CORRECTOR, *CUSTOM_GRID_SAMPLERS]
EXACT = [name for name in comfy.samplers.SAMPLER_NAMES if name not in APPROXIMATE]


def get_sigmas(model, steps=6):
    return execute_node("BasicScheduler", model=model, scheduler="simple", steps=steps)


@pytest.mark.parametrize("leftover_noise", [False, True])
@pytest.mark.parametrize("name", EXACT)
def test_exact_samplers_match_the_oracle_with_per_step_weights_and_history(
    model, latent, record_calls, name, leftover_noise
):
    sigmas = get_sigmas(model)[: -2 if leftover_noise else None]
    (recording_model, call_sigmas), recorder = record_calls(model), StepRecorder()
    baseline = sample_latent(recording_model, latent, name, sigmas, cfg=2)
    baseline_calls = call_sigmas.copy()
    actual = sample_latent(recorder.attach_to(recording_model), latent, name, sigmas, cfg=2)
    expected = sample_latent(
        model, latent, create_stepwise_sampler(name, HistoryCorrection()), sigmas, cfg=2
    )
    assert_exact(actual, expected, baseline)
    assert baseline_calls
    assert call_sigmas == baseline_calls * 2
    assert recorder.steps == list(pairwise(sigmas.tolist()))
    assert recorder.get_counts() == (len(sigmas) - 1, len(sigmas) - 1, False)


@pytest.mark.parametrize("name", ["euler", "heun", "dpmpp_2m"])
def test_edm_schedule_matches_the_oracle(latent, name):
    model = create_gaussian_model()
    sigma_max = float(model.get_model_object("model_sampling").sigma_max)

    def apply_edm_form(x, denoised, sigma, sigma_next):
        fraction = sigma / sigma_max
        return apply_eq18(x, denoised, 0.08 * fraction, 0.03 * (1 - fraction)) if sigma_next else x

    schedule = execute_node("DCWScheduleVariance", form="edm", low=0.08, high=0.03)
    assert_exact(
        sample_latent(execute_node("DCWApply", model=model, schedule=schedule), latent, name),
        sample_latent(model, latent, create_stepwise_sampler(name, apply_edm_form)),
        sample_latent(model, latent, name),
    )


@given(
    name=st.sampled_from(["euler", "heun", "dpm_2", "heunpp2", "ipndm", "euler_ancestral"]),
    levels=st.lists(st.integers(1, 140), min_size=2, max_size=7, unique=True),
    to_zero=st.booleans(),
)
def test_random_decreasing_sigmas_match_the_oracle(name, levels, to_zero):
    model, latent = create_gaussian_model(), {"samples": torch.zeros(1, 4, 5, 6)}
    sigmas, recorder = (
        torch.tensor(sorted(levels, reverse=True) + [0] * to_zero) / 10,
        StepRecorder(),
    )
    assert_exact(
        sample_latent(recorder.attach_to(model), latent, name, sigmas),
        sample_latent(model, latent, create_stepwise_sampler(name, HistoryCorrection()), sigmas),
        sample_latent(model, latent, name, sigmas),
    )
    assert recorder.steps == list(pairwise(sigmas.tolist()))


@pytest.mark.parametrize("name", PREDICTOR_CORRECTOR)
def test_predictor_corrector_samplers_report_each_step_once(model, latent, name):
    sigmas, recorder = get_sigmas(model), StepRecorder()
    sample_latent(recorder.attach_to(model), latent, name, sigmas)
    assert recorder.steps == list(pairwise(sigmas.tolist()))
    assert recorder.run_result.corrected_step_count == 6


@pytest.mark.parametrize("name", CUSTOM_GRID_SAMPLERS)
def test_custom_grid_samplers_report_each_step_once(model, latent, name):
    recorder = StepRecorder()
    sample_latent(recorder.attach_to(model), latent, name)
    path = [recorder.steps[0][0], *(sigma_next for _, sigma_next in recorder.steps)]
    assert recorder.steps == list(pairwise(path))
    assert path[:-1] == pytest.approx(sorted(set(path), reverse=True)[:-1])
    # A step to 0 is corrected only if it starts at one of the sigmas, which dpm_fast's does not.
    assert (
        recorder.run_result.corrected_step_count + (name == "dpm_fast") == len(recorder.steps) > 1
    )


@pytest.mark.parametrize("end", [None, -1])
@pytest.mark.parametrize("name", comfy.samplers.SAMPLER_NAMES)
def test_replaced_state_is_passed_to_the_model_and_returned(model, latent, name, end):
    """The corrector ignores the sampler's own state, and takes an Euler step."""
    starts, states, model_inputs, results = [], [], [], []

    def begin(denoised, sigma, x):
        starts.append((x.clone(), sigma, denoised))

    def take_euler_step(_, sigma_next, mask):
        x, sigma, denoised = starts[-1]
        states.append(denoised.lerp(x, sigma_next / sigma) + 0.01)
        model_inputs.append([])
        return states[-1].clone()

    def record_input(inner, x, *args, **kwargs):
        model_inputs[-1].append(x.clone())
        return inner(x, *args, **kwargs)

    def handler(run):
        model_inputs.append([])
        run = replace(run, model=hook.ModelProxy(record_input, run.model))
        corrector = SimpleNamespace(begin=begin, end=take_euler_step, applied_weights={})
        results.append(run.sample(corrector).x)
        return results[0]

    sample_latent(hook.patch_model(model, handler), latent, name, get_sigmas(model)[:end])
    received = [*(inputs[0] for inputs in model_inputs[1 : len(states)]), results[0]]
    assert len(states) > 1
    assert torch.equal(torch.stack(received), torch.stack(states))
    assert torch.equal(torch.stack([x for x, _, _ in starts[1:]]), torch.stack(states[:-1]))


@pytest.mark.parametrize(
    ("name", "min_ratio", "max_ratio"),
    [
        ("uni_pc", 0.9, 1.1),
        ("uni_pc_bh2", 0.9, 1.1),
        ("sa_solver", 0.9, 1.1),
        ("sa_solver_pece", 0.9, 1.1),
        ("dpm_fast", 0.6, 1.4),
        ("dpm_adaptive", 0.6, 1.4),
    ],
)
def test_approximate_samplers_match_the_exact_gain_within_tolerance(
    model, latent, name, min_ratio, max_ratio
):
    """The baseline is an exactly corrected sampler of the same kind, on the same steps.

    It is compared by the gain in the sample's norm, since the two may not share their noise.
    """
    schedule = execute_node("DCWScheduleConstant", form="literal", low=0.004, high=0.004)
    patched = execute_node("DCWApply", model=model, schedule=schedule)
    sigmas = actual_sigmas = get_sigmas(model, steps=12)
    if name in CUSTOM_GRID_SAMPLERS:
        actual_sigmas = get_visited_sigmas(model, latent, name, sigmas)
    exact_sampler = "dpmpp_2m" if name not in CUSTOM_GRID_SAMPLERS else "dpm_2"
    if name.startswith("sa_solver"):
        exact_sampler = comfy.samplers.ksampler("dpmpp_2m_sde", {"eta": 0.0})
        name = comfy.samplers.ksampler(name, {"tau_func": lambda sigma: 0.0})

    def get_gain(sampler, steps):
        baseline = sample_latent(model, latent, sampler, steps)
        return (sample_latent(patched, latent, sampler, steps).norm() / baseline.norm()).log()

    assert min_ratio < get_gain(name, sigmas) / get_gain(exact_sampler, actual_sigmas) < max_ratio


@pytest.mark.parametrize("name", PREDICTOR_CORRECTOR)
def test_predictor_corrector_offset_decays_with_the_state(model, latent, constant_schedule, name):
    """With a prediction of 0 a sampler only scales its state, so the true result is known."""
    inputs = []
    zero_model = model.clone()
    zero_model.set_model_unet_function_wrapper(
        lambda _, args: inputs.append(args["input"]) or torch.zeros_like(args["input"])
    )
    sampler = comfy.samplers.ksampler(name, {"s_noise": 0.0}) if name.startswith("sa") else name
    sample_latent(zero_model, latent, sampler, steps=8)
    expected = inputs[-1]
    for _ in range(7):
        expected = apply_constant_correction(expected, torch.zeros_like(expected))
    sample_latent(
        execute_node("DCWApply", model=zero_model, schedule=constant_schedule),
        latent,
        sampler,
        steps=8,
    )
    assert (inputs[-1] - expected).norm() < 1e-3 * expected.norm()


def get_visited_sigmas(model, latent, name, sigmas):
    sampler = comfy.samplers.sampler_object(name)
    inner, visited = sampler.sampler_function, [float(sigmas[0])]

    def record_sigmas(*args, callback, **kwargs):
        return inner(*args, callback=lambda info: visited.append(float(info["sigma"])), **kwargs)

    sampler.sampler_function = record_sigmas
    sample_latent(model, latent, sampler, sigmas)
    return torch.tensor([*sorted({round(sigma, 5) for sigma in visited}, reverse=True), 0.0])


def test_uni_pc_is_repeatable_with_cached_sigmas(model, latent, constant_schedule):
    inputs = create_run_inputs(
        execute_node("DCWApply", model=model, schedule=constant_schedule), latent, "uni_pc"
    )
    runs = [
        execute_node("SamplerCustomAdvanced", noise=execute_node("RandomNoise"), **inputs)
        for _ in range(2)
    ]
    assert torch.equal(runs[0]["samples"], runs[1]["samples"])


@pytest.mark.parametrize("name", ["euler", "heun", "dpm_2"])
def test_churn_error_is_smaller_than_the_correction(model, latent, constant_schedule, name):
    """The hook gets the state after the noise injection, so that noise is corrected too."""
    churn_sampler, oracle = (
        comfy.samplers.ksampler(name),
        create_rewritten_sampler(name, apply_constant_correction),
    )
    churn_sampler.extra_options = oracle.extra_options = {"s_churn": 100.0}  # Their maximum.
    actual = sample_latent(
        model,
        latent,
        execute_node("DCWSampler", sampler=churn_sampler, schedule=constant_schedule),
        steps=10,
    )
    expected, baseline = (
        sample_latent(model, latent, x, steps=10) for x in (oracle, churn_sampler)
    )
    assert (actual - expected).norm() < 0.7 * (expected - baseline).norm()


def test_void_sampler_is_rejected_by_name(model, latent, constant_schedule):
    sampler = pytest.importorskip("comfy_extras.nodes_void").VOID_DDIM()
    with pytest.raises(ValueError, match="cannot correct the sampler VOID_DDIM"):
        sample_latent(
            execute_node("DCWApply", model=model, schedule=constant_schedule), latent, sampler
        )


def test_upscaling_sampler_is_corrected(constant_schedule):
    model = create_gaussian_model()
    upscaling = execute_node("SamplerLCMUpscale", scale_ratio=2.0)
    latent = {"samples": torch.zeros(1, 4, 8, 8)}
    baseline = sample_latent(model, latent, upscaling)
    actual = sample_latent(
        model, latent, execute_node("DCWSampler", sampler=upscaling, schedule=constant_schedule)
    )
    assert actual.shape == (1, 4, 16, 16)
    assert 1.005 < actual.std() / baseline.std() < 1.1
