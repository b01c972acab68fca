import re

import pytest
import torch

from devtools.comfyui import execute_node, import_package_module
from devtools.denoisers import create_gaussian_model
from devtools.runs import create_run_inputs, sample_latent
from devtools.tiny_models import ARCHITECTURES, create_prompts, create_tiny_model
from support.architectures import pack_streams, require_architecture
from support.assertions import is_changed


class IdentityVae:
    def decode(self, samples):
        return samples.movedim(1, -1)


@pytest.fixture
def run_compare(monkeypatch):
    """The sheet's cells by label, and its note."""
    module, sheets = import_package_module("nodes.definitions.compare"), []
    draw = module.draw_contact_sheet
    monkeypatch.setattr(
        module, "draw_contact_sheet", lambda *args: sheets.append(args) or draw(*args)
    )

    def run_compare(**inputs):
        execute_node("DCWCompare", vae=IdentityVae(), **inputs)
        return dict(sheets[-1][0]), sheets[-1][1]

    return run_compare


@pytest.mark.parametrize("is_later_stage", [False, True])
@pytest.mark.parametrize("architecture", ["SD15", "WAN21_T2V", "LTXAV"])
def test_each_cell_equals_the_run_at_its_strength(run_compare, architecture, is_later_stage):
    require_architecture(architecture)
    model, generator = create_tiny_model(architecture), torch.Generator().manual_seed(1)
    shapes = ARCHITECTURES[architecture].latent_shapes
    streams = [torch.randn(shape, generator=generator) for shape in shapes]
    latent = pack_streams(streams)
    latent["noise_mask"] = torch.ones(shapes[0][-2:]).tril()
    sigmas = execute_node("BasicScheduler", model=model, scheduler="simple", steps=6)[
        3 * is_later_stage :
    ]
    # The paper's schedule differs between a later stage and img2img.
    schedule = execute_node("DCWScheduleVariance") if is_later_stage else None
    noise = (
        execute_node("DisableNoise")
        if is_later_stage
        else execute_node("RandomNoise", noise_seed=4)
    )

    def create_inputs(strength):
        patched = execute_node("DCWApply", model=model, strength=strength, schedule=schedule)
        return create_run_inputs(
            patched, latent, "euler", sigmas, cfg=3.0, prompts=create_prompts()
        )

    noise_inputs = {"noise": noise} if is_later_stage else {"seed": 4}
    cells, _ = run_compare(
        **create_inputs(2.0), **noise_inputs, schedule=schedule, strengths="1; -0.5"
    )
    assert list(cells) == ["0 (no DCW)", "strength 1", "strength -0.5"]
    for cell, strength in zip(cells.values(), (0.0, 1.0, -0.5), strict=True):
        result = execute_node("SamplerCustomAdvanced", noise=noise, **create_inputs(strength))[
            "samples"
        ]
        decoded = IdentityVae().decode(result.unbind()[0] if result.is_nested else result)
        assert torch.equal(cell, decoded[:, 1] if decoded.ndim == 5 else decoded)


def test_reference_cell_of_a_later_stage_matches_a_long_run(model, latent, run_compare):
    short, long = (
        execute_node("BasicScheduler", model=model, scheduler="simple", steps=n) for n in (8, 200)
    )
    start = {"samples": sample_latent(model, latent, sigmas=short[:3], cfg=3.0, seed=5)}
    noise, long_run = (
        execute_node("DisableNoise"),
        create_run_inputs(model, start, sigmas=long[50:], cfg=3.0),
    )
    reference = IdentityVae().decode(
        execute_node("SamplerCustomAdvanced", noise=noise, **long_run)["samples"]
    )
    cells, _ = run_compare(**long_run | {"sigmas": short[2:]}, noise=noise, many_step=True)
    assert cells["many steps"].dist(reference) < 0.2 * cells["0 (no DCW)"].dist(reference)


def test_labels_mark_uncorrected_cells(model, latent, constant_schedule, run_compare, caplog):
    caplog.set_level("INFO", "dcw-sampling")
    cells, note = run_compare(**create_run_inputs(model, latent), many_step=True)
    assert list(cells) == ["0 (no DCW)"]
    assert "set model_kind to ordinary" in note
    assert note.endswith("There is no reference image either.")
    assert caplog.messages[-1] == f"DCW: {note}"

    masked = create_run_inputs(model, {**latent, "noise_mask": torch.zeros(16, 16)}, "lcm", cfg=3.0)
    cells, note = run_compare(**masked, schedule=constant_schedule, strengths="1", many_step=True)
    assert list(cells) == ["0 (no DCW)", "1 (no DCW)"]
    assert "no reference image: the sampler starts each step from new noise" in note


def test_speedup_shows_the_full_the_accelerated_and_the_uncorrected_run(model, latent, run_compare):
    run = {"steps": 20, "cfg": 5.0}
    cells, note = run_compare(**create_run_inputs(model, latent, **run), speedup=2.5, seed=3)
    labels = [re.fullmatch(r"(.*), \d+\.\d s", label)[1] for label in cells]
    assert labels == ["full: 20 steps", "DCW: 8 steps", "no DCW: 8 steps"]
    assert note == "DCW Accelerate takes 8 of 20 steps."
    full, accelerated, thinned = cells.values()
    for cell, variant in (
        (full, model),
        (accelerated, execute_node("DCWAccelerate", model=model, speedup=2.5)),
    ):
        assert torch.equal(
            cell, IdentityVae().decode(sample_latent(variant, latent, seed=3, **run))
        )
    assert is_changed(thinned, accelerated)

    cells, note = run_compare(**create_run_inputs(model, latent, "lcm", **run), speedup=2.5)
    assert (len(cells), "skips this run" in note) == (1, True)


def test_audio_is_rejected(run_compare):
    inputs = create_run_inputs(
        create_gaussian_model("FLOW", "ACEAudio"), {"samples": torch.zeros(1, 8, 16, 9)}
    )
    with pytest.raises(ValueError, match="not an image or a video"):
        run_compare(**inputs)


def test_speedup_ignores_strengths_and_schedule(model, latent, run_compare):
    schedule = import_package_module("dcw_core").Variance(family="another")
    inputs = create_run_inputs(model, latent, steps=20)
    cells, _ = run_compare(**inputs, speedup=2.0, strengths="", schedule=schedule)
    assert len(cells) == 3
