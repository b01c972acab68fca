import gc
import math
import re
import weakref

import comfy.hooks
import comfy.nested_tensor
import comfy.sample
import pytest
import torch
from comfy_extras.nodes_easycache import LazyCacheNode
from torch.utils._python_dispatch import TorchDispatchMode

from devtools.comfyui import execute_node, get_node_outputs, import_package_module
from devtools.denoisers import (
    create_conditioning,
    create_gaussian_model,
    create_model_from_denoiser,
)
from devtools.runs import create_run_inputs, sample_latent

ZEROS = {"samples": torch.zeros(8, 4, 32, 32)}


@pytest.fixture
def run_probe(monkeypatch, drawn_charts):
    """Runs the node on the arguments of `create_run_inputs`, and returns its measurement."""
    module, results = import_package_module("nodes.definitions.bias_probe"), []
    draw = module.draw_bias_chart
    monkeypatch.setattr(module, "draw_bias_chart", lambda bias: results.append(bias) or draw(bias))

    def run_probe(*run, prompts=None, steps=6, **inputs):
        inputs = {"model_kind": "ordinary", "seed": 5, **inputs}
        _, report = get_node_outputs(
            "DCWBiasProbe", **create_run_inputs(*run, prompts=prompts, steps=steps), **inputs
        )
        assert results[-1].summary
        assert all(text.startswith(results[-1].summary) for text in (report, drawn_charts[-1].note))
        return results[-1]

    return run_probe


@pytest.mark.parametrize("flow", [False, True])
def test_curves_equal_their_closed_forms(run_probe, flow):
    """On unit Gaussian data D = a·x / (a² + σ²), and the predicted noise is σ·x / (a² + σ²)."""
    model = create_gaussian_model("FLOW" if flow else "EPS", "ChromaRadiance")
    sigmas = [1.0, 0.8, 0.5, 0.2, 0.0] if flow else [9.0, 4.0, 1.0, 0.3, 0.0]
    latent = {"samples": torch.zeros(24, 3, 64, 64)}
    data = {"samples": comfy.sample.prepare_noise(torch.zeros(30, 3, 64, 64), 99)}
    schedule = execute_node("DCWScheduleConstant", form="literal", low=0.1, high=0.0)
    bias = run_probe(
        model, latent, "euler", torch.tensor(sigmas), schedule=schedule, reference=data
    )

    scales = [1 - sigma if flow else 1 for sigma in sigmas]
    totals = [a**2 + sigma**2 for a, sigma in zip(scales, sigmas, strict=True)]

    def get_expected(step, low, high):
        """From the state's variance in each band. The low band has a quarter of the values."""
        gain, total = (sigmas[step] / totals[step]) ** 2, low / 4 + 3 * high / 4
        signal_gain = (scales[step] / totals[step]) ** 2
        # Three standard errors of a mean over the low band's 74,000 values.
        return pytest.approx(
            (gain * total, gain * low / 4, gain * high * 3 / 4, signal_gain * total), 0.016
        )

    baseline = low = sigmas[0] ** 2
    for step in range(4):
        assert bias.forward[step] == get_expected(step, totals[step], totals[step])
        assert bias.baseline[step] == get_expected(step, baseline, baseline)
        assert bias.corrected[step] == get_expected(step, low, baseline)
        shrink, denoised = sigmas[step + 1] / sigmas[step], scales[step] / totals[step]
        euler = denoised + shrink * (1 - denoised)
        baseline, low = baseline * euler**2, low * (euler + 0.1 * (euler - denoised)) ** 2
    assert (bias.fixed_step, bias.noise_response) == (2, pytest.approx([0.5] * 5, 0.016))
    assert "less noise in a step than it should" in bias.format_report()


@pytest.mark.parametrize(("strength", "action"), [(1.0, "Keep it on"), (-1.0, "Lower strength")])
def test_probe_reports_the_masked_gain_of_a_later_stage(run_probe, strength, action):
    """On unit Gaussian data, the reference solution scales the state to variance 1."""
    model, noise = create_gaussian_model("EPS", "ChromaRadiance"), execute_node("DisableNoise")
    sigmas, mask = torch.tensor([4.0, 2.0, 1.0, 0.5, 0.0]), torch.ones(32, 32).tril()
    start = 17**0.5 * comfy.sample.prepare_noise(torch.zeros(4, 3, 32, 32), 1)
    run = ({"samples": start, "noise_mask": mask}, "euler", sigmas)
    baseline, corrected = (
        execute_node("SamplerCustomAdvanced", noise=noise, **create_run_inputs(variant, *run))[
            "samples"
        ]
        for variant in (
            model,
            execute_node("DCWApply", model=model, strength=strength, model_kind="ordinary"),
        )
    )
    before, after = (((x - start / 17**0.5) * mask).norm() for x in (baseline, corrected))
    report = run_probe(model, *run, noise=noise, strength=strength).format_report()
    fraction = int(re.match(r"With DCW the result is (\d+)%", report)[1]) / 100
    assert fraction == pytest.approx(abs(1 - float(after / before)), abs=0.03)
    assert action in report
    assert len(report) < 250


@pytest.mark.parametrize(
    ("sampler", "summary"),
    [
        ("dpmpp_sde", "the reference solution"),
        ("dpm_adaptive", "no reference solution: the sampler chooses its own steps"),
        ("lcm", "no reference solution"),
    ],
)
def test_probe_summarises_and_plots_each_kind_of_sampler(
    model, image_latent, run_probe, constant_schedule, drawn_charts, sampler, summary
):
    assert summary in run_probe(model, image_latent, sampler, schedule=constant_schedule).summary
    lines = [line for panel in drawn_charts[0].panels for line in panel.lines.values()]
    assert {math.isfinite(value) for line in lines for value in line} == {True}


def test_skipped_run_has_no_corrected_curve(model, latent, run_probe, caplog):
    caplog.set_level("INFO", "dcw-sampling")
    assert not run_probe(model, latent, model_kind="auto").corrected
    assert re.match("DCW: Skipped.*model_kind to ordinary", caplog.messages[-1])


def test_probe_reports_an_unchanged_run_as_dcw_apply_does(model, latent, run_probe, get_statuses):
    """The strength is so small that rounding undoes every correction."""
    options = {"strength": 1e-30, "model_kind": "ordinary"}
    sample_latent(execute_node("DCWApply", model=model, **options), latent)
    applied = get_statuses()[-1]
    assert "Changed nothing" in applied
    assert run_probe(model, latent, **options).summary in applied


def test_report_includes_the_uncertainty_of_the_bias(run_probe):
    small, large = (
        run_probe(create_gaussian_model(), latent, steps=40)
        for latent in (
            {"samples": torch.zeros(1, 4, 8, 8)},
            {"samples": torch.zeros(64, 4, 32, 32)},
        )
    )
    bias = max(map(abs, small.get_relative_errors(small.baseline, "noise")[1:]))
    assert f"up to {bias:.1%}" in small.format_report()
    assert small.format_report().endswith("± 37.5%. A larger batch measures it more precisely.")
    assert large.format_report().endswith("less noise in a step than it should, ± 1.2%.")


def test_probe_measures_only_inside_the_mask(run_probe):
    corner = {**ZEROS, "noise_mask": torch.nn.functional.pad(torch.ones(16, 16), (0, 16, 0, 16))}
    total, masked = (run_probe(create_gaussian_model(), variant) for variant in (ZEROS, corner))
    expected = total.get_relative_errors(total.baseline, "noise")
    assert masked.get_relative_errors(masked.baseline, "noise") == pytest.approx(expected, abs=0.05)
    assert expected[-1] < -0.1


@pytest.mark.parametrize(
    ("latent_format", "samples"),
    [
        ("SD15", ZEROS["samples"]),
        ("HunyuanImage21Refiner", torch.zeros(1, 32, 1, 24, 24)),
        (
            "LTXV",
            comfy.nested_tensor.NestedTensor(
                [torch.zeros(1, 128, 3, 8, 8), torch.zeros(1, 8, 64, 16)]
            ),
        ),
    ],
)
def test_probe_samples_clean_latents_for_a_run_with_leftover_noise(
    run_probe, latent_format, samples
):
    model, sigmas = (
        create_gaussian_model("FLOW", latent_format),
        torch.tensor([1.0, 0.9, 0.7, 0.5, 0.3]),
    )
    bias = run_probe(model, {"samples": samples}, "euler", sigmas)
    # At σ = 0.5, half of a state is noise.
    assert bias.forward[3].noise == pytest.approx(0.5, abs=0.02)
    assert "closer" in bias.summary


def test_probe_validates_the_reference_shape(run_probe):
    model, latent = (
        create_gaussian_model("FLOW", "HunyuanImage21Refiner"),
        torch.zeros(1, 32, 1, 8, 8),
    )
    ones = {"samples": torch.ones(2, 32, 1, 4, 4)}
    assert run_probe(model, {"samples": latent}, reference=ones).forward[-1].denoised > 0.8
    for variant, shape in (
        (model, (1, 64, 1, 4, 4)),
        (create_gaussian_model("FLOW", "Wan21"), (1, 4, 8, 8)),
    ):
        with pytest.raises(ValueError, match="reference has shape"):
            run_probe(variant, {"samples": latent}, reference={"samples": torch.ones(shape)})


def test_probe_rejects_nan_and_an_empty_mask(run_probe):
    model, nan = create_gaussian_model(), {"samples": ZEROS["samples"] * math.nan}
    with pytest.raises(ValueError, match="latent_image has an empty mask"):
        run_probe(model, {**ZEROS, "noise_mask": torch.zeros(32, 32)})
    with pytest.raises(ValueError, match="NaN or infinite values even without DCW"):
        run_probe(model, nan)
    with pytest.raises(ValueError, match="reference leads to NaN"):
        run_probe(model, ZEROS, reference=nan)
    with pytest.raises(ValueError, match="Lower strength"):
        run_probe(model, ZEROS, strength=1e30)


def test_lazy_cache_does_not_change_the_noise_response(model, latent, run_probe):
    cached = LazyCacheNode.execute(model, 3.0, 0.0, 1.0, False).args[0]
    data = {"samples": sample_latent(model, latent, seed=1)}
    actual, expected = (run_probe(variant, latent, reference=data) for variant in (cached, model))
    assert actual.baseline != expected.baseline
    assert expected.noise_response
    assert actual.noise_response == expected.noise_response


def test_every_call_gets_the_hook_keyframe_of_its_sigma(run_probe):
    network, call_log = torch.nn.Linear(1, 1), []
    torch.nn.init.zeros_(network.weight)

    def denoise(x, scale, sigma, _):
        call_log.append((float(sigma.max()), float(network.weight)))
        return x * scale / (scale**2 + sigma**2)

    model, keyframes = (
        create_model_from_denoiser(network, denoise, "FLOW", "SD15"),
        comfy.hooks.HookKeyframeGroup(),
    )
    hooks = comfy.hooks.create_hook_lora({}, 1.0, 0.0)
    (hook,) = hooks.hooks
    hook.need_weight_init = False
    hook.weights = {"diffusion_model.network.weight": ("diff", (torch.ones(1, 1),))}
    for strength, percent in ((1.0, 0.0), (2.0, 0.3), (3.0, 0.7)):
        keyframes.add(comfy.hooks.HookKeyframe(strength, percent))
    hooks.set_keyframes_on_hooks(keyframes)
    run_probe(
        model,
        ZEROS,
        prompts=[comfy.hooks.set_hooks_for_conditioning(create_conditioning(), hooks)] * 2,
    )
    assert {weight for _, weight in call_log} == {1, 2, 3}
    assert call_log == [(sigma, 1 + (sigma <= 0.7) + (sigma <= 0.3)) for sigma, _ in call_log]


@pytest.mark.parametrize("sampler", ["euler", "euler_ancestral"])
def test_memory_does_not_grow_with_steps(run_probe, sampler, request):
    gc.disable()  # A latent in a reference cycle must count, whenever a collection would run.
    request.addfinalizer(gc.enable)
    latent, live, counts = {"samples": torch.zeros(1, 4, 22, 26)}, weakref.WeakSet(), []

    class StorageCounter(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape == latent["samples"].shape:
                live.add(result.untyped_storage())
                counts[-1] = max(counts[-1], len(live))
            return result

    for steps in (6, 30):
        counts.append(0)
        with StorageCounter():
            run_probe(create_gaussian_model(), latent, sampler, steps=steps)
    assert 5 < counts[1] <= counts[0] + 1


def test_probe_accounts_for_the_model_noise_scale(run_probe):
    def denoise(x, scale, sigma, _):
        return x * scale / (scale**2 + (8 * sigma) ** 2)

    model = create_model_from_denoiser(torch.nn.Identity(), denoise, "FLOW", "SD15")
    if not hasattr(model.model.model_sampling, "set_noise_scale"):
        pytest.skip("This ComfyUI has no noise scale.")
    model.model.model_sampling.set_noise_scale(8.0)
    bias = run_probe(model, ZEROS)
    # At σ = 1 the state is pure noise. Four standard errors of a mean over 33,000 values.
    assert (bias.baseline[0][0], bias.forward[0][0]) == pytest.approx((1, 1), abs=0.03)
