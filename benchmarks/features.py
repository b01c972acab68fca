"""Real images, and the networks that compute features of images."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Both networks were trained with ImageNet's statistics.
_MEAN, _STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def read_images(path: Path, max_count: int) -> Tensor:
    """uint8 [N, 32, 32, 3], from an .npz with an `images` array or from a directory of images."""
    if path.is_dir():
        extensions = Image.registered_extensions()
        files = sorted(file for file in path.rglob("*") if file.suffix.lower() in extensions)
        images = np.array(
            [ImageOps.fit(Image.open(file).convert("RGB"), (32, 32)) for file in files[:max_count]]
        )
    else:
        arrays = np.load(path)
        images = arrays["images" if "images" in arrays else arrays.files[0]][:max_count]
    if images.dtype != np.uint8 or images.shape[1:] != (32, 32, 3) or len(images) < 2:
        raise ValueError(f"{path} must contain two or more uint8 images, as [n, 32, 32, 3].")
    return torch.from_numpy(images)


@torch.inference_mode()
def extract_features(images: Tensor, network_name: str) -> Tensor:
    """Map images [B, 3, H, W] in [0, 1] to [B, width]. The network is "inception" or "dinov2"."""
    network, size = _load_network(network_name)
    features = []
    for batch in images.split(2 if DEVICE == "cpu" else 256):
        pixels = ((batch - _MEAN) / _STD).to(DEVICE)
        resized = torch.nn.functional.interpolate(pixels, size, mode="bilinear")
        features.append(network(resized).cpu())
    return torch.cat(features)


@cache
def _load_network(name: str) -> tuple[Callable[[Tensor], Tensor], int]:
    """The network and its input size. Its library is imported here because that takes seconds."""
    if name == "inception":
        import timm

        inception = timm.create_model("inception_v3.tv_in1k", pretrained=True, num_classes=0)
        return inception.eval().to(DEVICE, memory_format=torch.channels_last), 299
    from transformers import AutoModel

    dino = AutoModel.from_pretrained("facebook/dinov2-small").eval().to(DEVICE)
    # The multiple of its patch size that is nearest to the latent models' 128 pixels.
    return lambda pixels: dino(pixels).pooler_output, 126
