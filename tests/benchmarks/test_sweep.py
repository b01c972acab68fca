"""The sampling and scoring that the quality benchmarks share, in a real ComfyUI."""

from dataclasses import replace

import pytest
import torch

from benchmarks.metrics import compute_snr
from benchmarks.patches import PATCHES
from benchmarks.run_config import Correction, Patch, RunConfig
from benchmarks.sampling import sample_reference, sample_run
from benchmarks.sweep_report import fails_acceleration, is_severe_loss, is_worse, print_apply_report
from benchmarks.sweep_runs import Outcome, draw_run, score_run
from support.assertions import is_changed

RUN = RunConfig("mixture-eps", guidance=4.0, seed=100, image_count=4, steps=12)
ACTIVE_PATCHES = [
    Patch("APG", (0.0, 5.0, -0.5)),
    Patch("RescaleCFG", (0.7,)),
    Patch("CFGZeroStar"),
    Patch("CFGNorm"),
    Patch("TCFG"),
    Patch("guidance interval", (0.1, 0.5)),
    Patch("late prompt", (0.5,)),
    Patch("prompt switch", (0.5,)),
    Patch("scheduled LoRA", (0.5, 0.0, 1.0)),
    Patch("LazyCache", (2.0,)),
    Patch("EasyCache", (2.0,)),
]


def count_cache_entries(environment):
    return len(list(environment.cache.directory.iterdir()))


@pytest.mark.parametrize("patch", ACTIVE_PATCHES, ids=str)
def test_patch_changes_its_own_run_and_no_later_one(patch, environment):
    config = replace(RUN, model="mixture-flow")
    patched = sample_run(replace(config, patch=patch), environment).samples
    baseline = sample_run(config, environment).samples
    assert is_changed(patched, baseline)
    assert compute_snr(patched, baseline).min() < 90
    uncached = replace(environment, comfyui_version="other")
    assert torch.equal(sample_run(config, uncached).samples, baseline)


@pytest.mark.parametrize("patch", [Patch(), Patch("guidance interval", (0.1, 0.5))], ids=str)
def test_long_built_in_run_approaches_the_reference(patch, environment):
    config = replace(RUN, model="mixture-flow", sampler="dpmpp_2m", steps=200, patch=patch)
    result = sample_run(config, environment)
    reference = sample_reference(config, result.sigmas, environment, 100)
    assert is_changed(result.samples, reference)
    assert compute_snr(result.samples, reference).median() > 35


def test_stochastic_reference_uses_the_sampler_noise(environment):
    config = replace(RUN, sampler="dpmpp_2m_sde", steps=30)
    result = sample_run(config, environment)
    stochastic, deterministic = (
        compute_snr(result.samples, sample_reference(run, result.sigmas, environment, 60)).median()
        for run in (config, RUN)
    )
    assert deterministic.isfinite()
    assert stochastic > deterministic + 10


def test_model_calls_exclude_steps_that_a_cache_reuses(environment):
    assert sample_run(replace(RUN, sampler="heun"), environment).call_count == 23
    assert sample_run(replace(RUN, patch=Patch("LazyCache", (2.0,))), environment).call_count < 12


def test_fewer_images_are_a_prefix_of_the_batch(environment):
    prefix = sample_run(replace(RUN, image_count=1), environment).samples
    assert compute_snr(prefix, sample_run(RUN, environment).samples[:1]).min() > 80


def test_another_package_hash_recomputes_only_the_corrected_run(environment):
    assert score_run(RUN, Correction(), environment).gain > 1
    assert count_cache_entries(environment) == 3
    score_run(RUN, Correction(), replace(environment, package_hash="other"))
    assert count_cache_entries(environment) == 4


def test_skipped_run_has_no_gain_and_needs_no_baseline(environment):
    outcome = score_run(RUN, Correction(model_kind="distilled"), environment)
    assert (outcome.is_changed, outcome.gain, count_cache_entries(environment)) == (False, 0, 1)


def test_draws_cover_every_sampler_scheduler_and_patch():
    from comfy.samplers import SAMPLER_NAMES, SCHEDULER_NAMES

    runs = [draw_run("latent", seed) for seed in range(1000)]
    assert {run.sampler for run in runs} == set(SAMPLER_NAMES)
    assert {run.scheduler for run in runs} == set(SCHEDULER_NAMES)
    assert {run.patch.name for run in runs} == set(PATCHES)


def test_report_counts_losses_and_a_skipped_run_as_no_gain(capsys):
    snrs = [(20, 26), (50, 45), (25, 10), (26, 24)]
    outcomes = [Outcome(RUN, "", *pair) for pair in snrs] + [Outcome(RUN, "Skipped")]
    assert list(map(is_worse, outcomes)) == [False, True, True, True, False]
    assert list(map(fails_acceleration, outcomes)) == [False, False, True, True, False]
    assert list(map(is_severe_loss, outcomes)) == [False, False, True, False, False]
    print_apply_report(outcomes, max_listed=1)
    assert "| all | 5 | 80% | -2.0 | -3.5 | 3 | 2 | 1 |" in capsys.readouterr().out
