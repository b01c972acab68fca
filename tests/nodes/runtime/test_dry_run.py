"""A dry run calls third-party samplers, and must have no side effects."""

import random
from functools import partial

import comfy.model_management
import comfy.utils
import numpy as np
import pytest
import torch
from comfy.k_diffusion.sampling import sample_dpmpp_2m, sample_euler
from comfy.samplers import KSAMPLER, sampler_object

from devtools.comfyui import execute_node, import_package_module
from devtools.runs import create_run_inputs, sample_latent


@pytest.fixture
def patched(model):
    import_package_module("dcw_core.dry_run")._get_cache_entry.cache_clear()
    return execute_node("DCWApply", model=model, model_kind="ordinary")


def test_forwarding_sampler_is_corrected_as_its_current_target(patched, latent):
    presets = []
    forwarding = KSAMPLER(lambda *args, **kwargs: presets[-1](*args, **kwargs))
    for function, name in ((sample_euler, "euler"), (sample_dpmpp_2m, "dpmpp_2m")):
        presets.append(function)
        assert torch.equal(
            sample_latent(patched, latent, forwarding), sample_latent(patched, latent, name)
        )


def test_wrapper_sigma_shift_is_preserved(patched, latent):
    def sample_with_lower_sigma(model, x, sigmas, wrapped, **kwargs):
        def call_with_lower_sigma(x, sigma, **options):
            return model(x, sigma * 0.9, **options)

        call_with_lower_sigma.inner_model = model.inner_model
        return wrapped.sampler_function(call_with_lower_sigma, x, sigmas, **kwargs)

    euler = sampler_object("euler")
    inside = execute_node("DCWSampler", sampler=euler, model_kind="ordinary")
    actual, expected = (
        sample_latent(patched, latent, KSAMPLER(sample_with_lower_sigma, {"wrapped": variant}))
        for variant in (euler, inside)
    )
    assert torch.equal(actual, expected)


def test_noise_added_by_a_wrapper_is_preserved(model, patched, latent):
    def add_noise(model, x, sigmas, wrapped, **kwargs):
        def call_model(x, sigma, **options):
            return model(x.add_(torch.randn_like(x) * sigma[0] / 5), sigma, **options)

        return wrapped.sampler_function(call_model, x, sigmas, **kwargs)

    sampler, results = KSAMPLER(add_noise, {"wrapped": sampler_object("euler")}), []
    for variant, seed in ((patched, 0), (patched, 1), (model, 0), (model, 1)):
        noise = torch.randn(latent["samples"].shape, generator=torch.manual_seed(5))
        guider, _, sigmas, _ = create_run_inputs(variant, latent).values()
        torch.manual_seed(seed)
        results.append(guider.sample(noise, 0 * noise, sampler, sigmas))
    assert results[0].dist(results[1]) > 0.8 * results[2].dist(results[3]) > 0


def test_dry_run_has_no_side_effects(model, patched, latent, monkeypatch):
    snapshots, progress = [], []
    monkeypatch.setattr(
        comfy.utils, "PROGRESS_BAR_HOOK", lambda *update, **_: progress.append(update[0])
    )

    def mutate_state(model, x, sigmas, notes, **kwargs):
        guider = model.inner_model
        marks = guider.cfg, len(notes), "mark" in guider.conds["positive"][0], model.noise.shape
        snapshots.append((random.random(), np.random.rand(), float(torch.rand(1)), *marks))
        guider.cfg, guider.conds["positive"][0]["mark"] = 2.0, notes.append(None)
        return sample_euler(model, x, sigmas, **kwargs)

    def run(model):
        random.seed(1), np.random.seed(1)
        sample_latent(model, latent, KSAMPLER(mutate_state, {"notes": []}))
        return snapshots[-1], [progress.pop(0) for _ in progress[:]]

    snapshot, updates = run(model)
    assert updates
    assert run(patched) == (snapshot, updates)
    assert len(snapshots) == 3


def sample_with_fixed_shape(model, x, sigmas, **kwargs):
    return sample_euler(model, x + torch.zeros(2, 4, 16, 16), sigmas, **kwargs)


def sample_with_guider_call(model, x, sigmas, **kwargs):
    model.inner_model(x, sigmas[:1].expand(len(x)))
    return sample_euler(model, x, sigmas, **kwargs)


@pytest.mark.parametrize("function", [sample_with_fixed_shape, sample_with_guider_call])
def test_sampler_that_needs_the_real_model_is_skipped(
    model, patched, latent, get_statuses, function
):
    actual, baseline = (
        sample_latent(variant, latent, KSAMPLER(function)) for variant in (patched, model)
    )
    assert torch.equal(actual, baseline)
    assert "Skipped: the sampler runs only on the real model" in get_statuses()[-1]


def test_cancel_during_a_dry_run_stops_the_run(patched, latent, get_statuses):
    def raise_interrupt(*args, **kwargs):
        raise comfy.model_management.InterruptProcessingException

    with pytest.raises(comfy.model_management.InterruptProcessingException):
        sample_latent(patched, latent, KSAMPLER(raise_interrupt))
    assert not get_statuses()


def test_dry_run_uses_one_thread_and_restores_the_thread_count(patched, latent, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    thread_counts = []

    def record_thread_count(*args, **kwargs):
        thread_counts.append(torch.get_num_threads())
        return sample_euler(*args, **kwargs)

    sample_latent(patched, latent, KSAMPLER(record_thread_count))
    assert thread_counts == [1, 2]
