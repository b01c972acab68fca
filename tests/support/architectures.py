"""Shared setup of the tests that are parametrised by architecture."""

import comfy.supported_models
import pytest
from comfy.nested_tensor import NestedTensor


def require_architecture(name):
    """Skip the test if the installed ComfyUI does not have the architecture `name`."""
    if not hasattr(comfy.supported_models, name):
        pytest.skip(f"This ComfyUI has no {name}.")


def pack_streams(streams):
    """A LATENT with one tensor, or with a nested tensor for several `streams`."""
    return {"samples": streams[0] if len(streams) == 1 else NestedTensor(streams)}
