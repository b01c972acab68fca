from collections import defaultdict

import folder_paths
import pytest
import torch

from devtools.comfyui import execute_node, import_package_module
from devtools.denoisers import create_model_from_denoiser
from devtools.runs import sample_latent


@pytest.fixture(autouse=True)
def auto_directory(tmp_path, monkeypatch):
    """Where automatic calibrations are saved. Each test starts without any."""
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "dcw", ([str(tmp_path)], set()))
    fit_store = import_package_module("nodes.calibration.fit_store")
    monkeypatch.setattr(fit_store, "_fits_in_memory", defaultdict(list))
    return tmp_path / "auto"


@pytest.fixture
def count_calls(record_calls):
    """The model calls of a 10-step run with a new node, as after a restart."""

    def count(model, latent, **options):
        recording_model, call_sigmas = record_calls(model)
        sample_latent(
            execute_node("DCWAutoCalibrate", model=recording_model),
            latent,
            steps=10,
            cfg=3.0,
            **options,
        )
        return len(call_sigmas)

    return count


@pytest.fixture(params=["EPS", "FLOW"])
def biased_model(request):
    """A model that calibration helps: its predictions are too large below the run's last σ."""

    def denoise(x, scale, sigma, _):
        return (1 + 0.1 * (sigma < 0.05)) * x * scale / (scale**2 + sigma**2)

    return create_model_from_denoiser(torch.nn.Identity(), denoise, request.param, "SD15")
