"""The hook's `Run` interface, and the precedence among handlers."""

from dataclasses import replace

import comfy.samplers
import pytest
import torch

from devtools.comfyui import execute_node, import_package_module
from devtools.denoisers import create_gaussian_model
from devtools.runs import sample_latent
from support.memory import MemoryTracker
from support.step_recorder import StepRecorder

hook = import_package_module("nodes.hook")
EULER = comfy.samplers.sampler_object("euler")


def wrap_in_other_sampler(sampler):
    def function(*args, wrapped, **kwargs):
        return wrapped.sampler_function(*args, **kwargs)

    return comfy.samplers.KSAMPLER(function, {"wrapped": sampler})


@pytest.mark.parametrize("name", ["euler_ancestral", "uni_pc", "sa_solver", "dpm_adaptive"])
def test_identity_corrector_gives_a_bit_identical_result(model, latent, name):
    results = []

    def handler(run):
        identity = import_package_module("dcw_core").Corrector()
        results.extend([run.sample(identity), run.sample(None)])
        return results[0].x

    actual = sample_latent(hook.patch_model(model, handler), latent, name)
    tracked, untracked = results
    assert (tracked.step_count > 0, tracked.corrected_step_count) == (True, 0)
    assert torch.equal(tracked.x, untracked.x)
    assert torch.equal(actual, sample_latent(model, latent, name))


def test_run_without_a_corrector_accepts_a_non_reporting_sampler(model, latent):
    silent_sampler = comfy.samplers.KSAMPLER(
        lambda *args, callback, **kwargs: EULER.sampler_function(*args, **kwargs)
    )
    patched = hook.patch_model(model, lambda run: run.sample(None).x)
    assert torch.equal(sample_latent(patched, latent, silent_sampler), sample_latent(model, latent))


@pytest.mark.parametrize("name", ["heun", "dpmpp_2m", "uni_pc"])
def test_dry_runs_on_another_model_have_no_side_effects(model, latent, name):
    def handler(run):
        stub_model = hook.ModelProxy(lambda _, x, sigma, **__: x / 2, run.model)
        dry_run, sigmas = (
            replace(run, model=stub_model, x=torch.ones(1, 1, 4, 4)),
            run.sigmas.clone(),
        )
        dry_run = replace(dry_run, kwargs={**run.kwargs, "callback": None})
        assert torch.equal(
            StepRecorder()(dry_run, is_dry_run=True), StepRecorder()(dry_run, is_dry_run=True)
        )
        assert torch.equal(run.sigmas, sigmas)
        return StepRecorder()(run)

    actual = sample_latent(hook.patch_model(model, handler), latent, name)
    assert torch.equal(actual, sample_latent(StepRecorder().attach_to(model), latent, name))


@pytest.mark.parametrize("is_dry_run", [False, True])
def test_inner_wrapper_overrides_a_patch_unless_alone_is_set(model, latent, is_dry_run):
    outer, inner = StepRecorder(), StepRecorder()
    patched = hook.patch_model(model, lambda run: outer(run, is_dry_run=is_dry_run))
    sample_latent(patched, latent, wrap_in_other_sampler(hook.wrap_sampler(EULER, inner)))
    assert outer.get_counts() == ((6, 6, False) if is_dry_run else (0, 0, True))
    assert hasattr(inner, "run_result") != is_dry_run


def test_get_handler_returns_the_handler_with_precedence(model):
    first, second = StepRecorder(), StepRecorder()
    patched, wrapped = first.attach_to(model).clone(), hook.wrap_sampler(EULER, second)
    assert hook.get_handler(model, EULER) is None
    assert hook.get_handler(patched, EULER) is first
    assert hook.get_handler(hook.patch_model(patched, None), EULER) is None
    assert hook.get_handler(patched, wrap_in_other_sampler(wrapped)) is second
    assert hook.get_handler(patched, hook.wrap_sampler(wrapped, first)) is first
    assert hook.get_handler(patched, hook.wrap_sampler(wrapped, None)) is None


@pytest.mark.parametrize("shape", [(0, 4, 8, 8), (1, 4, 0, 8)])
def test_empty_latent_is_passed_through(constant_schedule, shape):
    patched = execute_node("DCWApply", model=create_gaussian_model(), schedule=constant_schedule)
    assert sample_latent(patched, {"samples": torch.zeros(shape)}).shape == shape


@pytest.mark.parametrize(("name", "max_extra"), [("euler", 4), ("dpmpp_2m", 4), ("uni_pc", 5)])
def test_latents_retained_during_a_model_call_are_bounded(name, max_extra):
    """The prediction's history; the step's start; for uni_pc, the offset."""
    latent, live_bytes = {"samples": torch.zeros(1, 4, 128, 128)}, []

    def record_memory(apply_model, args):
        live_bytes.append(memory.live_bytes)
        return apply_model(args["input"], args["timestep"], **args["c"])

    model = create_gaussian_model()
    model.set_model_unet_function_wrapper(record_memory)
    for variant in (model, execute_node("DCWApply", model=model, model_kind="ordinary")):
        with MemoryTracker() as memory:
            sample_latent(variant, latent, name, steps=6)
    baseline, corrected = torch.tensor(live_bytes).chunk(2)
    extra = float((corrected - baseline).max()) / latent["samples"].nbytes
    assert 2 < extra < max_extra + 0.5
