import logging
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

sys.path += [str(Path(__file__).parent.parent), str(Path(__file__).parent)]

from devtools import comfyui

comfyui.start_comfyui()
# Its rounding is coarser than the tests' bounds.
torch.backends.cudnn.allow_tf32 = False

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", params=["eps", "flow"])
def model(request):
    """The exact mixture denoiser, over latents of [4, 16, 16]."""
    from devtools.mixture import create_mixture_model

    return create_mixture_model(flow=request.param == "flow", shape=(4, 16, 16), component_count=4)


@pytest.fixture
def latent():
    return {"samples": torch.zeros(2, 4, 16, 16)}


@pytest.fixture
def image_latent():
    """A nonzero latent, for img2img and inpainting."""
    return {"samples": torch.randn(2, 4, 16, 16, generator=torch.Generator().manual_seed(9))}


@pytest.fixture
def constant_schedule():
    """Eq. 18 with fixed λ, as `support.oracle.apply_constant_correction` computes it."""
    return comfyui.execute_node("DCWScheduleConstant", form="literal", low=0.04, high=0.015)


@pytest.fixture
def get_statuses(caplog):
    """A function that returns the node statuses logged so far."""
    caplog.set_level(logging.INFO, "dcw-sampling")
    return lambda: [r.getMessage() for r in caplog.records if r.name == "dcw-sampling"]


@pytest.fixture
def record_calls():
    """A function that returns a clone of a model, and the list that receives each call's σ."""

    def add_recorder(model):
        call_sigmas = []

        def wrapper(apply_model, args):
            call_sigmas.append(float(args["timestep"][0]))
            return apply_model(args["input"], args["timestep"], **args["c"])

        recording_model = model.clone()
        recording_model.set_model_unet_function_wrapper(wrapper)
        return recording_model, call_sigmas

    return add_recorder


@pytest.fixture
def drawn_charts(monkeypatch):
    """Each chart's title, note and panels, recorded by a stub of the slow `draw_chart`."""
    charts = []

    def draw(title, note, panels, columns=1):
        charts.append(SimpleNamespace(title=title, note=note, panels=panels))
        return torch.zeros(1, 8, 8, 3)

    monkeypatch.setattr(comfyui.import_package_module("nodes.plots.charts"), "draw_chart", draw)
    return charts
