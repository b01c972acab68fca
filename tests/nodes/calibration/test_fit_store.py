"""The storage and reuse of DCW Auto Calibrate's fits."""

import comfy.model_management
import pytest
import torch
from comfy.patcher_extension import WrappersMP

from devtools.comfyui import execute_node
from devtools.denoisers import create_model_from_denoiser
from devtools.runs import sample_latent

LATENT = {"samples": torch.zeros(4, 4, 16, 16)}
RUN = {"steps": 10, "cfg": 3.0}
# The fingerprint, the calibration and the run itself.
FIRST_RUN_CALLS = 10 + 120 + 10


def test_result_without_a_gain_is_stored_and_gives_the_default(get_statuses, count_calls):
    model = create_model_from_denoiser(
        torch.nn.Identity(), lambda x, *_: torch.ones_like(x), "EPS", "SD15"
    )
    # Each prediction is noise, which no weight can predict.
    model.add_wrapper_with_key(
        WrappersMP.PREDICT_NOISE,
        "test",
        lambda executor, x, *args: executor(x, *args) + torch.randn_like(x),
    )
    assert [count_calls(model, LATENT), count_calls(model, LATENT)] == [FIRST_RUN_CALLS, 20]
    assert (
        "default schedule. Nothing better was found by the calibration in auto/"
        in get_statuses()[-1]
    )


@pytest.mark.parametrize("side", [2, 9])
def test_fit_under_a_small_mask_is_not_reused_for_an_unmasked_run(
    biased_model, image_latent, count_calls, side
):
    latent = {"samples": image_latent["samples"].repeat(1, 1, 2, 2)}
    mask = torch.nn.functional.pad(torch.ones(side, side), (0, 32 - side, 0, 32 - side))
    masked_calls = count_calls(biased_model, {**latent, "noise_mask": mask})
    assert masked_calls == (20 if side == 2 else FIRST_RUN_CALLS)
    assert count_calls(biased_model, latent) == FIRST_RUN_CALLS


def test_damaged_file_is_reported(model, auto_directory, get_statuses, count_calls):
    count_calls(model, LATENT)
    (file,) = auto_directory.iterdir()
    file.write_bytes(file.read_bytes()[:50])
    assert count_calls(model, LATENT) == FIRST_RUN_CALLS
    assert f"{file.name} is damaged" in get_statuses()[-1]
    assert count_calls(model, LATENT) == 20


def test_unwritable_directory_is_reported(biased_model, auto_directory, get_statuses, count_calls):
    model = biased_model
    auto_directory.write_text("not a directory")
    assert count_calls(model, LATENT) == FIRST_RUN_CALLS
    assert "could not be saved" in get_statuses()[-1]
    assert count_calls(model, LATENT) == 20
    assert "the calibration in memory" in get_statuses()[-1]


def test_interrupted_calibration_saves_no_fit(model, auto_directory, count_calls):
    def cancel(apply_model, args):
        comfy.model_management.interrupt_current_processing(bool(args["timestep"][0] < 0.5))
        return apply_model(args["input"], args["timestep"], **args["c"])

    cancelled = execute_node("DCWAutoCalibrate", model=model)
    cancelled.set_model_unet_function_wrapper(cancel)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        sample_latent(cancelled, LATENT, **RUN)
    assert not auto_directory.exists()
    assert count_calls(model, LATENT) == FIRST_RUN_CALLS
