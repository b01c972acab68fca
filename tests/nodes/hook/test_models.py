"""Every kind of model and latent, against ComfyUI's loop with the correction written in."""

from functools import partial

import comfy.conds
import comfy.utils
import pytest
import torch

from devtools.comfyui import execute_node
from devtools.denoisers import create_gaussian_model
from devtools.runs import sample_latent
from devtools.tiny_models import ARCHITECTURES, create_prompts, create_tiny_model
from support.architectures import pack_streams, require_architecture
from support.oracle import apply_constant_correction, assert_exact, create_rewritten_sampler


def create_latent(shapes):
    return pack_streams([torch.zeros(shape) for shape in shapes])


def flatten_streams(samples):
    return comfy.utils.pack_latents(samples.unbind() if samples.is_nested else [samples])[0]


def create_stream_correction(shapes, axes):
    def correct(x, denoised):
        if len(shapes) == 1:
            return apply_constant_correction(x, denoised)
        streams = (comfy.utils.unpack_latents(packed, shapes) for packed in (x, denoised))
        parts = [
            apply_constant_correction(a, b, axes=c) for a, b, c in zip(*streams, axes, strict=True)
        ]
        return comfy.utils.pack_latents(parts)[0].view_as(x)

    return correct


def assert_both_nodes_exact(model, latent, constant_schedule, correction, **options):
    baseline = flatten_streams(sample_latent(model, latent, **options))
    expected = flatten_streams(
        sample_latent(model, latent, create_rewritten_sampler("euler", correction), **options)
    )
    wrapper = execute_node(
        "DCWSampler", sampler=execute_node("KSamplerSelect"), schedule=constant_schedule
    )
    for actual in (
        sample_latent(
            execute_node("DCWApply", model=model, schedule=constant_schedule), latent, **options
        ),
        sample_latent(model, latent, wrapper, **options),
    ):
        assert_exact(flatten_streams(actual), expected, baseline)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_built_in_architectures_match_the_oracle(name, constant_schedule):
    require_architecture(name)
    shapes = ARCHITECTURES[name].latent_shapes
    correction = create_stream_correction(shapes, [(-2, -1)] * len(shapes))
    options = {"steps": 4, "cfg": 2.0, "prompts": create_prompts()}
    assert_both_nodes_exact(
        create_tiny_model(name), create_latent(shapes), constant_schedule, correction, **options
    )


FAMILIES = [
    ("EPS", {}),
    ("V_PREDICTION", {}),
    ("V_PREDICTION", {"zsnr": True}),
    ("V_PREDICTION_EDM", {}),
    ("V_PREDICTION_CONTINUOUS", {}),
    ("EDM", {"sigma_data": 0.5}),
    ("STABLE_CASCADE", {}),
    ("FLOW_COSMOS", {}),
    ("FLOW", {"shift": 8.0}),
    ("FLUX", {}),
]


@pytest.mark.parametrize(("model_type", "settings"), FAMILIES)
def test_each_parametrisation_matches_the_oracle(model_type, settings, latent, constant_schedule):
    model = create_gaussian_model(model_type, **settings)
    assert_both_nodes_exact(model, latent, constant_schedule, apply_constant_correction)
    for form in ("edm", "ddpm"):
        schedule = execute_node("DCWScheduleVariance", form=form)
        assert (
            sample_latent(execute_node("DCWApply", model=model, schedule=schedule), latent)
            .isfinite()
            .all()
        )


@pytest.mark.parametrize(
    ("latent_format", "shape", "correction"),
    [
        ("SD15", (3, 4, 7, 1), apply_constant_correction),
        ("Wan21", (1, 16, 1, 5, 6), apply_constant_correction),
        ("Wan21", (2, 16, 5, 6, 7), apply_constant_correction),
        ("StableAudio1", (2, 64, 33), partial(apply_constant_correction, axes=(-1,))),
        ("ACEAudio", (1, 8, 16, 21), apply_constant_correction),
        (
            "Hunyuan3Dv2",
            (1, 64, 30),
            lambda x, denoised: x + (0.04 + 3 * 0.015) / 4 * (x - denoised),
        ),
    ],
)
def test_each_latent_format_is_transformed_along_its_axes(
    latent_format, shape, correction, constant_schedule
):
    assert_both_nodes_exact(
        create_gaussian_model("FLOW", latent_format),
        create_latent([shape]),
        constant_schedule,
        correction,
    )


def test_each_packed_stream_is_transformed_along_its_axes(constant_schedule):
    shapes = [(2, 4, 3, 5, 6), (2, 8, 11)]
    model = create_gaussian_model("FLOW")
    # As ComfyUI's packed models do, it requests `latent_shapes`.
    model.model.extra_conds = lambda **options: {
        "c_crossattn": comfy.conds.CONDRegular(options["cross_attn"]),
        "latent_shapes": comfy.conds.CONDConstant(options["latent_shapes"]),
    }
    assert_both_nodes_exact(
        model,
        create_latent(shapes),
        constant_schedule,
        create_stream_correction(shapes, [(-2, -1), (-1,)]),
    )
