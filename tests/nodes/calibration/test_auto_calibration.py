"""DCW Auto Calibrate."""

import pytest
import torch
from comfy.nested_tensor import NestedTensor
from comfy.patcher_extension import WrappersMP

from benchmarks.metrics import compute_snr
from devtools.comfyui import execute_node, load_builtin_nodes
from devtools.denoisers import create_gaussian_model
from devtools.runs import create_run_inputs, run_ksampler, sample_latent, sample_reference_solution
from support.memory import MemoryTracker
from support.simulated_device import SimulatedDevice

LATENT = {"samples": torch.zeros(4, 4, 16, 16)}
RUN = {"steps": 10, "cfg": 3.0}
# The fingerprint, the calibration and the run itself.
FIRST_RUN_CALLS = 10 + 120 + 10


def auto_calibrate(model, **options):
    return execute_node("DCWAutoCalibrate", model=model, **options)


def test_first_run_calibrates_and_later_runs_reuse_the_fit(
    biased_model, auto_directory, get_statuses, record_calls
):
    recording_model, call_sigmas = record_calls(biased_model)
    first = sample_latent(patched := auto_calibrate(recording_model), LATENT, **RUN)
    assert len(call_sigmas) == FIRST_RUN_CALLS
    assert "with a new calibration. On a test image it was" in get_statuses()[-1]
    assert torch.equal(sample_latent(patched, LATENT, **RUN), first)
    sample_latent(patched, {"samples": torch.zeros(1, 4, 16, 16)}, seed=8, **RUN)
    assert len(call_sigmas) == FIRST_RUN_CALLS + 20
    (file,) = auto_directory.iterdir()
    assert file.name in get_statuses()[-1]
    loaded = execute_node("DCWLoadSchedule", schedule_name=f"auto/{file.name}")
    assert torch.equal(
        sample_latent(
            execute_node("DCWApply", model=recording_model, schedule=loaded), LATENT, **RUN
        ),
        first,
    )
    file.unlink()
    assert torch.equal(sample_latent(patched, LATENT, **RUN), first)
    assert file.exists()


def test_calibration_outperforms_the_default_on_other_seeds(biased_model):
    sample_latent(auto_calibrate(biased_model), LATENT, seed=31, **RUN)
    reference = sample_reference_solution(create_run_inputs(biased_model, LATENT, **RUN), seed=77)
    calibrated, default = (
        compute_snr(sample_latent(patched, LATENT, seed=77, **RUN), reference).mean()
        for patched in (auto_calibrate(biased_model), execute_node("DCWApply", model=biased_model))
    )
    assert default.isfinite()
    assert calibrated > default + 1


def test_model_that_fails_on_the_test_input_gets_the_default(model, get_statuses, auto_directory):
    def require_batch(apply_model, args):
        assert len(args["input"]) >= 4
        return apply_model(args["input"], args["timestep"], **args["c"])

    strict = model.clone()
    strict.set_model_unet_function_wrapper(require_batch)
    result = sample_latent(auto_calibrate(strict), LATENT, **RUN)
    assert "Not calibrated: the model does not run on a small test input" in get_statuses()[-1]
    assert torch.equal(result, sample_latent(execute_node("DCWApply", model=model), LATENT, **RUN))
    assert not auto_directory.exists()


def test_calibration_resumes_after_a_temporary_failure(model, auto_directory):
    errors = [torch.OutOfMemoryError()]

    def fail_once(apply_model, args):
        if errors:
            raise errors.pop()
        return apply_model(args["input"], args["timestep"], **args["c"])

    failing = model.clone()
    failing.set_model_unet_function_wrapper(fail_once)
    patched = auto_calibrate(failing)
    sample_latent(patched, LATENT, **RUN)
    assert not auto_directory.exists()
    sample_latent(patched, LATENT, **RUN)
    assert len(list(auto_directory.iterdir())) == 1


def test_each_stage_of_a_split_run_is_calibrated_separately(model, auto_directory):
    def sample_in_stages(model, steps=8, **options):
        run = {"node_id": "KSamplerAdvanced", "steps": steps, "cfg": 3.0, **options}
        first = run_ksampler(
            model, LATENT, end_at_step=steps // 2, return_with_leftover_noise="enable", **run
        )
        return run_ksampler(model, first, start_at_step=steps // 2, add_noise="disable", **run)[
            "samples"
        ]

    reference = sample_reference_solution(create_run_inputs(model, LATENT, cfg=3.0))
    calibrated, baseline = (
        compute_snr(sample_in_stages(variant), reference).mean()
        for variant in (auto_calibrate(model), model)
    )
    assert baseline.isfinite()
    assert calibrated > baseline + 4
    assert len(list(auto_directory.iterdir())) == 2


def test_last_stage_is_judged_by_the_steps_of_the_whole_run(model, image_latent, auto_directory):
    """Its own 8 unguided steps would look distilled."""
    stage = {"steps": 24, "start_at_step": 16, "add_noise": "disable"}
    run_ksampler(auto_calibrate(model), image_latent, "KSamplerAdvanced", **stage)
    assert len(list(auto_directory.iterdir())) == 1


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        ({"steps": 4, "cfg": 1.0}, "distilled"),
        ({"sampler": "lcm"}, "new noise"),
        ({"sampler": "euler_cfg_pp"}, "CFG++"),
        ({"steps": 1}, "two steps or more"),
    ],
)
def test_run_with_no_reference_solution_is_skipped(
    model, auto_directory, get_statuses, run, reason
):
    actual, baseline = (
        sample_latent(variant, LATENT, **RUN | run) for variant in (auto_calibrate(model), model)
    )
    assert torch.equal(actual, baseline)
    assert reason in get_statuses()[-1]
    assert not auto_directory.exists()


def test_mask_too_small_to_fit_on_gets_the_default(
    model, image_latent, auto_directory, get_statuses
):
    masked = {**image_latent, "noise_mask": torch.eye(16)}
    actual = sample_latent(auto_calibrate(model), masked, **RUN)
    assert "too small to calibrate on" in get_statuses()[-1]
    assert torch.equal(actual, sample_latent(execute_node("DCWApply", model=model), masked, **RUN))
    assert not auto_directory.exists()


def test_failed_calibration_is_not_retried(model, get_statuses):
    call_sigmas = []

    def fail_at_low_sigma(apply_model, args):
        call_sigmas.append(float(args["timestep"][0]))
        result = apply_model(args["input"], args["timestep"], **args["c"])
        return result * (torch.nan if call_sigmas[-1] < 0.03 else 1)

    patched = auto_calibrate(model)
    patched.set_model_unet_function_wrapper(fail_at_low_sigma)
    for expected in (50, 60):
        assert sample_latent(patched, LATENT, **RUN).isfinite().all()
        assert len(call_sigmas) == expected
        assert "Not calibrated: the reference solution has NaN" in get_statuses()[-1]


def test_later_node_or_zero_strength_disables_calibration(model, auto_directory, get_statuses):
    expected = sample_latent(execute_node("DCWApply", model=model), LATENT, **RUN)
    assert torch.equal(
        sample_latent(execute_node("DCWApply", model=auto_calibrate(model)), LATENT, **RUN),
        expected,
    )
    wrapped = execute_node("DCWSampler", sampler=execute_node("KSamplerSelect"))
    assert torch.equal(sample_latent(auto_calibrate(model), LATENT, wrapped, **RUN), expected)
    assert torch.equal(
        *(
            sample_latent(variant, LATENT, **RUN)
            for variant in (auto_calibrate(model, strength=0), model)
        )
    )
    assert get_statuses()[-1].endswith("strength is 0.")
    assert not auto_directory.exists()


def test_upstream_wrapper_is_called_once_per_trial(model, record_calls):
    (recording_model, call_sigmas), runs = record_calls(model), []

    def count_run_calls(executor, *args, **kwargs):
        before, result = len(call_sigmas), executor(*args, **kwargs)
        runs.append(len(call_sigmas) - before)
        return result

    recording_model.add_wrapper_with_key(
        WrappersMP.OUTER_SAMPLE, "another package", count_run_calls
    )
    sample_latent(auto_calibrate(recording_model), LATENT, **RUN)
    assert runs == [10, 30, 10, 10, 50, 10, 10, 10]


def test_run_with_a_step_cache_is_neither_corrected_nor_calibrated(
    model, auto_directory, get_statuses
):
    load_builtin_nodes("easycache")
    cached = execute_node("LazyCache", model=model)
    baseline = sample_latent(cached, LATENT, **RUN)
    for variant in (auto_calibrate(cached), execute_node("DCWApply", model=cached)):
        assert torch.equal(sample_latent(variant, LATENT, **RUN), baseline)
        assert "a cache node skips model calls" in get_statuses()[-1]
    assert not auto_directory.exists()


def test_calibration_supports_packed_streams_and_another_device(biased_model, get_statuses):
    packed = {"samples": NestedTensor([torch.zeros(1, 4, 2, 8, 8), torch.zeros(1, 8, 40)])}
    sample_latent(auto_calibrate(biased_model), packed, **RUN)
    assert "a new calibration" in get_statuses()[-1]
    with SimulatedDevice() as device:
        sample_latent(
            auto_calibrate(device.load_model(biased_model)), LATENT, "euler_ancestral", **RUN
        )
    assert "Saved as auto/model_euler_ancestral" in get_statuses()[-1]


def test_peak_memory_is_independent_of_the_step_count():
    model, latent = create_gaussian_model(), {"samples": torch.zeros(1, 4, 144, 144)}
    peaks = []
    for patched, steps in [
        (execute_node("DCWApply", model=model), 10),
        *((auto_calibrate(model), n) for n in (10, 20)),
    ]:
        with MemoryTracker() as memory:
            sample_latent(patched, latent, steps=steps, cfg=3.0)
        peaks.append(memory.peak_bytes / latent["samples"].nbytes)
    default, short, long = peaks
    assert default < short < default + 10
    assert long < short + 0.5
