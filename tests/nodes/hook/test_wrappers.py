"""The hook inside and outside third-party wrappers and chains of samplers."""

from functools import partial

import comfy.samplers
import pytest
import torch
from comfy.samplers import KSAMPLER

from devtools.comfyui import execute_node, import_package_module
from devtools.denoisers import create_gaussian_model
from devtools.runs import sample_latent
from support.assertions import is_changed
from support.oracle import apply_constant_correction, assert_exact, create_rewritten_sampler
from support.sampler_loops import (
    sample_euler,
)
from support.step_recorder import StepRecorder


@pytest.fixture(scope="module", params=["EPS", "FLOW"])
def model(request):
    """Overrides the mixture with a model that accepts latents of any size."""
    return create_gaussian_model(request.param)


def wrap_with_sigma_shift(inner):
    """As Detail Daemon: a wrapper that tells the model a lower σ than the sampler's."""

    def function(model, x, sigmas, *, wrapped, **kwargs):
        def shifted(x, sigma, **options):
            if sigma[0] == sigmas[0]:
                return model(x, sigma, **options)
            return model(x, sigma * 0.93, **options)

        shifted.inner_model, shifted.sigmas = model.inner_model, model.sigmas
        return wrapped.sampler_function(shifted, x, sigmas, **kwargs, **wrapped.extra_options)

    return KSAMPLER(function, {"wrapped": inner})


@pytest.mark.parametrize("name", ["euler", "heun", "dpmpp_2s_ancestral", "dpmpp_2m"])
def test_dcw_sampler_matches_the_oracle_inside_and_outside_a_wrapper(
    model, latent, constant_schedule, name
):
    builtin = comfy.samplers.sampler_object(name)

    def wrap_dcw(sampler, **options):
        return execute_node("DCWSampler", sampler=sampler, **options)

    baseline = sample_latent(model, latent, wrap_with_sigma_shift(builtin))
    expected = sample_latent(
        model,
        latent,
        wrap_with_sigma_shift(create_rewritten_sampler(name, apply_constant_correction)),
    )
    inside = wrap_with_sigma_shift(wrap_dcw(builtin, schedule=constant_schedule))
    assert_exact(sample_latent(model, latent, inside), expected, baseline)
    assert_exact(
        sample_latent(
            model, latent, wrap_dcw(wrap_with_sigma_shift(builtin), schedule=constant_schedule)
        ),
        expected,
        baseline,
    )
    # A patch is overridden by a wrapper that it cannot see.
    assert_exact(sample_latent(StepRecorder().attach_to(model), latent, inside), expected, baseline)


def test_chained_samplers_match_the_oracle(model, latent, constant_schedule):
    def chain_samplers(first, second):
        def function(model, x, sigmas, extra_args, callback, disable):
            x = first.sampler_function(model, x, sigmas[:3], extra_args, callback, disable)
            return second.sampler_function(model, x, sigmas[2:], extra_args, callback, disable)

        return KSAMPLER(function)

    names = "euler", "heun"
    builtin = [comfy.samplers.sampler_object(name) for name in names]
    expected = sample_latent(
        model,
        latent,
        chain_samplers(*(create_rewritten_sampler(n, apply_constant_correction) for n in names)),
    )
    baseline = sample_latent(model, latent, chain_samplers(*builtin))
    patched = execute_node("DCWApply", model=model, schedule=constant_schedule)
    assert_exact(sample_latent(patched, latent, chain_samplers(*builtin)), expected, baseline)
    wrapped = [
        execute_node("DCWSampler", sampler=sampler, schedule=constant_schedule)
        for sampler in builtin
    ]
    assert_exact(sample_latent(model, latent, chain_samplers(*wrapped)), expected, baseline)


def test_wrapper_shares_options_and_does_not_modify_the_original():
    builtin = comfy.samplers.ksampler("euler_ancestral", {"eta": 0.5}, {"random": True})
    function = builtin.sampler_function
    wrapped = execute_node("DCWSampler", sampler=builtin)
    assert (wrapped.extra_options, wrapped.inpaint_options) == ({"eta": 0.5}, {"random": True})
    assert builtin.sampler_function is function


def test_uni_pc_is_corrected_from_inside_a_chain(model, latent):
    def sample_in_halves(model, x, sigmas, wrapped, **kwargs):
        x = wrapped.sampler_function(model, x, sigmas[:4], **kwargs)
        return wrapped.sampler_function(model, x, sigmas[3:], **kwargs)

    builtin = comfy.samplers.sampler_object("uni_pc")
    inside = import_package_module("nodes.hook").wrap_sampler(builtin, recorder := StepRecorder())
    actual = sample_latent(
        StepRecorder().attach_to(model), latent, KSAMPLER(sample_in_halves, {"wrapped": inside})
    )
    assert recorder.run_result.corrected_step_count == 3
    baseline = sample_latent(model, latent, KSAMPLER(sample_in_halves, {"wrapped": builtin}))
    assert is_changed(actual, baseline)
    assert not torch.allclose(actual, baseline)


def test_unknown_keyword_arguments_are_forwarded(model, latent, constant_schedule):
    received = {}

    def sample_with_new_argument(model, x, sigmas, extra_args, callback, disable, new_argument):
        received["sampler"] = new_argument
        return sample_euler(model, x, sigmas, extra_args, callback, disable)

    def add_argument(executor, *args, **kwargs):
        return executor(*args, **kwargs, new_argument=2)

    def remove_argument(executor, *args, new_argument, **kwargs):
        received["outer"] = new_argument
        return executor(*args, **kwargs)

    before = model.clone()
    before.add_wrapper_with_key("outer_sample", "before", add_argument)
    after = execute_node("DCWApply", model=before, schedule=constant_schedule).clone()
    after.add_wrapper_with_key("outer_sample", "after", remove_argument)
    sample_latent(after, latent, KSAMPLER(sample_with_new_argument, {"new_argument": 1}))
    assert received == {"sampler": 1, "outer": 2}


def test_wrapper_may_pass_its_arguments_by_position(model, latent, constant_schedule):
    def forward_positionally(model, x, sigmas, extra_args, callback, disable, wrapped):
        return wrapped.sampler_function(model, x, sigmas, extra_args, callback, disable)

    actual = execute_node(
        "DCWSampler", sampler=comfy.samplers.sampler_object("euler"), schedule=constant_schedule
    )
    wrapper = KSAMPLER(forward_positionally, {"wrapped": actual})
    assert torch.equal(sample_latent(model, latent, wrapper), sample_latent(model, latent, actual))


def test_wrapper_that_hides_the_model_is_rejected_only_from_inside(
    model, latent, constant_schedule
):
    def hide_model(model, x, sigmas, wrapped, **kwargs):
        return wrapped.sampler_function(partial(model), x, sigmas, **kwargs)

    builtin = comfy.samplers.sampler_object("euler")
    actual = execute_node("DCWSampler", sampler=builtin, schedule=constant_schedule)
    with pytest.raises(ValueError, match="sampler euler: its wrapper hides the model"):
        sample_latent(model, latent, KSAMPLER(hide_model, {"wrapped": actual}))
    outside = execute_node(
        "DCWSampler", sampler=KSAMPLER(hide_model, {"wrapped": builtin}), schedule=constant_schedule
    )
    assert torch.equal(sample_latent(model, latent, outside), sample_latent(model, latent, actual))


def test_sampler_may_enter_inference_mode(model, latent, constant_schedule):
    def outside_inference_mode(executor, *args, **kwargs):
        with torch.inference_mode(False), torch.no_grad():
            return executor(*args, **kwargs)

    patched = execute_node("DCWApply", model=model, schedule=constant_schedule)
    sigmas = execute_node("BasicScheduler", model=model, scheduler="simple", steps=6)[:-2]
    expected = sample_latent(patched, latent, KSAMPLER(sample_euler), sigmas)
    patched.add_wrapper_with_key("sampler_sample", "test", outside_inference_mode)
    actual = sample_latent(patched, latent, KSAMPLER(torch.inference_mode()(sample_euler)), sigmas)
    assert torch.equal(actual, expected)
