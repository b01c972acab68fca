import pytest
import torch

from benchmarks.cache import DiskCache
from benchmarks.environment import BUILTIN_NODE_FILES, Environment
from devtools import comfyui
from devtools.latent_models.networks import SPECS, Denoiser, save_denoiser


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """Checkpoints of the latent models with random weights."""
    directory = tmp_path_factory.mktemp("models")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for name, spec in SPECS.items():
            denoiser = Denoiser(spec)
            for parameter in denoiser.parameters():
                torch.nn.init.normal_(parameter, std=0.04)
            save_denoiser(denoiser, directory / f"{name}.safetensors")
    return directory


@pytest.fixture
def environment(tmp_path, model_directory):
    comfyui.load_builtin_nodes(*BUILTIN_NODE_FILES)
    return Environment(DiskCache(tmp_path), "test", "package", model_directory)
