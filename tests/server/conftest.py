import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import save_file

from devtools.browser import CHROMIUM, close_inactive_tabs, open_frontend
from devtools.server import PREVIEW_ARGUMENTS, serve

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def server():
    with serve(arguments=PREVIEW_ARGUMENTS) as running_server:
        yield running_server


@pytest.fixture(scope="session")
def shared_page(server):
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed, so no browser test was run.")
    with open_frontend(server) as opened_page:
        yield opened_page


@pytest.fixture
def page(shared_page):
    close_inactive_tabs(shared_page)
    return shared_page


@pytest.fixture(scope="session")
def create_lora_patch(server, shared_page):
    """Each file has a layer of the tiny SD 1.5 and one of the tiny Wan."""
    key, wan = "lora_unet_input_blocks_0_0", "diffusion_model.head.head"
    (server.base_directory / "models/loras").mkdir(parents=True, exist_ok=True)
    for size, name in enumerate(("ink", "oil", "8step_Lightning"), 1):
        weights = {
            f"{key}.lora_up.weight": torch.full((32, 1, 1, 1), 0.1 * size),
            f"{key}.lora_down.weight": torch.linspace(-1, 1, 36).view(1, 4, 3, 3),
            f"{wan}.lora_up.weight": torch.full((64, 1), 0.1 * size),
            f"{wan}.lora_down.weight": torch.linspace(-1, 1, 24).view(1, 24),
        }
        save_file(weights, server.base_directory / f"models/loras/{name}.safetensors")
    shared_page.evaluate("app.refreshComboInNodes()")
    return lambda name: ["LoraLoaderModelOnly", {"lora_name": f"{name}.safetensors"}]
