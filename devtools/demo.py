"""Samples a pretrained model in a real ComfyUI server, with and without DCW Accelerate."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from . import comfyui
from .server import Graph, Server, serve

STEP_COUNT = 20
SPEEDUP = 4


def sample_variants(server: Server, image_count: int = 16) -> dict[str, torch.Tensor]:
    """Return the full, the accelerated and the equally short run of one seed, by label.

    Each is `image_count` images of [32, 32, 3], with values from 0 to 1.
    """
    graph = Graph()
    model = graph.add("DevCifarLoader")
    vae = graph.add("VAELoader", vae_name="pixel_space")
    inputs = {
        "latent_image": graph.add(
            "EmptyChromaRadianceLatentImage", width=32, height=32, batch_size=image_count
        ),
        "positive": [model[0], 1],
        "negative": [model[0], 1],
        "sampler_name": "euler",
        "scheduler": "simple",
        "seed": 0,
        "cfg": 1,
        "denoise": 1,
    }
    accelerated_model = graph.add("DCWAccelerate", model=model, speedup=SPEEDUP)
    variants = {
        f"{STEP_COUNT} steps": (model, STEP_COUNT),
        f"DCW Accelerate, speedup {SPEEDUP}": (accelerated_model, STEP_COUNT),
        f"{STEP_COUNT // SPEEDUP} steps without DCW": (model, STEP_COUNT // SPEEDUP),
    }
    preview_ids = {}
    for label, (variant, step_count) in variants.items():
        latent = graph.add("KSampler", model=variant, steps=step_count, **inputs)
        decoded = graph.add("VAEDecode", samples=latent, vae=vae)
        preview_ids[label] = graph.add("PreviewImage", images=decoded)[0]
    outputs = server.run_prompt(graph)
    return {
        label: torch.from_numpy(np.array(server.get_images(outputs[node_id]))) / 255
        for label, node_id in preview_ids.items()
    }


def save_contact_sheet(variants: dict[str, torch.Tensor], path: Path) -> None:
    sheet_module = comfyui.import_package_module("nodes.plots.contact_sheet")
    (sheet,) = sheet_module.draw_contact_sheet(list(variants.items()), "")
    Image.fromarray((sheet * 255).round().byte().numpy()).save(path)


def main() -> None:
    path = comfyui.DEV_DIRECTORY / "demo.png"
    print("Starting ComfyUI. The first run downloads google/ddpm-cifar10-32 (143 MB).", flush=True)
    with serve() as server:
        save_contact_sheet(sample_variants(server), path)
        print(*(line for line in server.log.splitlines() if "DCW:" in line), sep="\n")
    print(path)


if __name__ == "__main__":
    main()
