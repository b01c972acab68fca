import comfy.latent_formats
import comfy.nested_tensor
import pytest
import torch
import torch.nn.functional as F

from devtools.comfyui import execute_node
from devtools.denoisers import create_gaussian_model
from devtools.runs import create_run_inputs, sample_latent
from support.assertions import is_changed
from support.oracle import apply_constant_correction, assert_exact, create_rewritten_sampler

SIGMAS = torch.tensor([0.9, 0.8, 0.6, 0.4, 0.2, 0.0])


def create_model(format_name):
    return create_gaussian_model(
        "FLOW", type(format_name, (comfy.latent_formats.LatentFormat,), {})
    )


def sample_corrected(format_name, latent):
    """No noise is added, so that two layouts of one latent start from the same state."""
    model, results = create_model(format_name), []
    for variant in (execute_node("DCWApply", model=model, model_kind="ordinary"), model):
        guider, sampler, *_ = create_run_inputs(variant, {}).values()
        results.append(guider.sample(latent * 0, latent, sampler, SIGMAS))
    # The model is elementwise, so an uncorrected run is equivariant to every layout.
    assert is_changed(*(x.unbind()[-1] if x.is_nested else x for x in results))
    return results[0]


def draw_smooth_latent(*shape):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return noise.cumsum(-1).cumsum(-2) / 4


def test_flux_2_is_corrected_unpacked():
    latent = draw_smooth_latent(2, 4, 16, 24)
    packed = sample_corrected("Flux2", F.pixel_unshuffle(latent, 2))
    torch.testing.assert_close(F.pixel_shuffle(packed, 2), sample_corrected("Image", latent))


def test_minimax_audio_is_corrected_along_the_time_axis_only():
    video, audio = draw_smooth_latent(1, 4, 2, 8, 8), draw_smooth_latent(1, 4, 2, 40)
    result = sample_corrected("MiniMaxH3AV", comfy.nested_tensor.NestedTensor([video, audio]))
    expected = sample_corrected("Audio", audio.flatten(1, 2)).view_as(audio)
    torch.testing.assert_close(result.unbind()[1], expected)


@pytest.mark.parametrize("name", ["Hunyuan3Dv2", "Trellis2SLAT", "Pixal3D", "Direct3D"])
def test_token_latent_correction_is_permutation_equivariant(name):
    latent, order = draw_smooth_latent(1, 4, 32, 1), torch.randperm(32)
    result = sample_corrected(name, latent[:, :, order])
    torch.testing.assert_close(result, sample_corrected(name, latent)[:, :, order])


@pytest.mark.parametrize("name", ["Flux2", "MiniMaxH3AV", "Trellis2SLAT"])
def test_paper_forms_transform_the_stored_layout(name, constant_schedule):
    model, latent = create_model(name), {"samples": draw_smooth_latent(1, 4, 2, 8)}
    assert_exact(
        sample_latent(execute_node("DCWApply", model=model, schedule=constant_schedule), latent),
        sample_latent(model, latent, create_rewritten_sampler("euler", apply_constant_correction)),
        sample_latent(model, latent),
    )
