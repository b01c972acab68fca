"""The hook under loops with the call patterns of third-party samplers."""

from functools import partial
from itertools import pairwise

import comfy.samplers
import pytest
import torch
from comfy.samplers import KSAMPLER
from hypothesis import given
from hypothesis import strategies as st

from devtools.comfyui import execute_node
from devtools.denoisers import create_gaussian_model
from devtools.runs import sample_latent
from support.oracle import HistoryCorrection, assert_exact
from support.sampler_loops import (
    create_reporting_euler,
    create_segmented_sampler,
    sample_dy,
    sample_euler,
    sample_in_place,
    sample_momentumized,
    sample_res4lyf,
    sample_silent,
    sample_supreme,
    sample_tiled,
    sample_two_line_euler,
)
from support.step_recorder import StepRecorder


@pytest.fixture(scope="module", params=["EPS", "FLOW"])
def model(request):
    """Overrides the mixture with a model that accepts latents of any size."""
    return create_gaussian_model(request.param)


def sample_with_oracle(model, latent, function, options, sigmas, recorder):
    """The corrected result, the oracle's and the baseline."""
    sampler = KSAMPLER(function, options)
    oracle = KSAMPLER(function, {**options, "correct": HistoryCorrection()})
    runs = (recorder.attach_to(model), sampler), (model, oracle), (model, sampler)
    return [
        sample_latent(run_model, latent, run_sampler, sigmas) for run_model, run_sampler in runs
    ]


@pytest.mark.parametrize("end", [None, -2])
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (sample_euler, {}),
        (create_reporting_euler(lambda sigmas: {"sigma": sigmas}), {}),
        (create_reporting_euler(lambda sigmas: {"sigma": None}), {}),
        (sample_in_place, {}),
        (sample_dy, {"report": "after"}),
        (sample_dy, {"report": "twice"}),
        (sample_res4lyf, {}),
        (sample_tiled, {}),
        (sample_momentumized, {}),
    ],
)
def test_third_party_call_patterns_match_the_oracle(model, latent, function, options, end):
    sigmas = execute_node("BasicScheduler", model=model, scheduler="simple", steps=6)[:end]
    assert_exact(
        *sample_with_oracle(model, latent, function, options, sigmas, recorder := StepRecorder())
    )
    assert recorder.steps == list(pairwise(sigmas.tolist()))


def test_state_reported_before_its_churn_is_corrected(model, latent):
    options = {"churn": 0.5}
    actual, expected, baseline = sample_with_oracle(
        model, latent, sample_momentumized, options, None, StepRecorder()
    )
    assert (actual - expected).norm() < 0.3 * (expected - baseline).norm()


def test_restart_is_not_tracked_as_a_step(model, latent):
    def restart(model, x, sigmas, **kwargs):
        x = sample_euler(model, x, sigmas[:3], **kwargs)
        return sample_euler(model, x + 0.5 * torch.randn_like(x), sigmas[3:], **kwargs)

    sigmas, recorder = torch.tensor([0.9, 0.6, 0.3, 0.7, 0.3, 0.0]), StepRecorder()
    sample_latent(recorder.attach_to(model), latent, KSAMPLER(restart), sigmas)
    assert recorder.steps == list(pairwise(sigmas[[0, 1, 3, 4, 5]].tolist()))


def test_sampler_that_skips_its_first_step_is_tracked(model, latent):
    """As bleh's CFG Init."""
    builtin = comfy.samplers.sampler_object("euler").sampler_function
    sampler = KSAMPLER(lambda model, x, sigmas, **kwargs: builtin(model, x, sigmas[1:], **kwargs))
    sigmas, recorder = torch.tensor([0.9, 0.7, 0.5, 0.3, 0.0]), StepRecorder()
    sample_latent(recorder.attach_to(model), latent, sampler, sigmas)
    assert [sigma_next for _, sigma_next in recorder.steps] == sigmas[2:].tolist()


def test_segmented_euler_equals_unsegmented_euler(model, latent):
    patched = StepRecorder().attach_to(model)
    assert torch.equal(
        sample_latent(patched, latent, create_segmented_sampler("euler")),
        sample_latent(patched, latent),
    )


@given(second_line=st.sets(st.integers(0, 5), min_size=1, max_size=5), is_numbered=st.booleans())
def test_loop_with_an_untracked_step_is_rejected(model, second_line, is_numbered):
    options = {"second_line": second_line, "index": lambda i: i * is_numbered}
    latent, sampler = {"samples": torch.zeros(1, 4, 4, 4)}, KSAMPLER(sample_two_line_euler, options)
    with pytest.raises(ValueError, match="starts its steps from more than one line of code"):
        sample_latent(StepRecorder().attach_to(model), latent, sampler)


class CustomSampler(comfy.samplers.Sampler):
    def sample(self, guider, sigmas, extra_args, callback, noise, *args):
        return noise

    @classmethod
    @torch.no_grad()
    def method(cls, *args, **kwargs):
        return sample_silent(*args, **kwargs)


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (KSAMPLER(sample_silent), "silent: it does not report"),
        (KSAMPLER(partial(sample_euler, to_input=torch.clone)), "euler: it exposes only copies"),
        (KSAMPLER(sample_res4lyf, {"to_report": torch.clone}), "res4lyf: it exposes only copies"),
        (KSAMPLER(sample_supreme), "supreme: it reports each stage"),
        (create_segmented_sampler("uni_pc"), "segments: it runs uni_pc or sa_solver as one of"),
        (
            create_segmented_sampler("euler", "sa_solver"),
            "segments: it runs uni_pc or sa_solver as one of",
        ),
        (
            create_segmented_sampler("sa_solver", "euler"),
            "segments: it runs uni_pc or sa_solver as one of",
        ),
        (KSAMPLER(CustomSampler.method), "CustomSampler.method: it does not report"),
        (CustomSampler(), "CustomSampler: it has no sampler_function"),
    ],
)
def test_unsupported_sampler_is_rejected_by_name(
    model, latent, constant_schedule, sampler, message
):
    with pytest.raises(ValueError, match=f"cannot correct the sampler {message}"):
        sample_latent(
            execute_node("DCWApply", model=model, schedule=constant_schedule), latent, sampler
        )
    off = execute_node("DCWSampler", sampler=sampler, strength=0.0)
    assert torch.equal(sample_latent(model, latent, off), sample_latent(model, latent, sampler))
