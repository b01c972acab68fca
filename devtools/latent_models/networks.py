"""The latent models as denoisers, and their checkpoint format."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from .dit import DiT
from .unet import UNet

AUTOENCODER_CHANNEL_COUNT = 32
LATENT_SIZE = 16
_MIN_QUANTIZED_ELEMENT_COUNT = 60_000


@dataclass(frozen=True)
class ModelSpec:
    """A model's architecture and latent space.

    Attributes:
        create_network: Takes `channel_count` and `class_count`.
        prediction: "flow" for velocity, or "eps" for noise on SD 1.5's betas.
        class_count: Labels run from 1 to this. Label 0 is unconditional.
        channel_count: Fewer than the autoencoder's 32 are whitened principal components.
        packed: Whether 2×2 patches are moved into the channels, as ComfyUI does for FLUX.2.
    """

    create_network: Callable[[int, int], nn.Module]
    prediction: Literal["flow", "eps"]
    class_count: int
    channel_count: int
    packed: bool

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        """[C, H, W] of one 128-pixel image, as the sampler sees it."""
        if self.packed:
            return 4 * self.channel_count, LATENT_SIZE // 2, LATENT_SIZE // 2
        return self.channel_count, LATENT_SIZE, LATENT_SIZE


SPECS = {
    "flowers-dit": ModelSpec(
        partial(DiT, width=256, depth=6), "flow", class_count=102, channel_count=32, packed=True
    ),
    "scenes-unet": ModelSpec(
        partial(UNet, width=64), "eps", class_count=6, channel_count=8, packed=False
    ),
}


class Denoiser(nn.Module):
    """A network with its preconditioning, and the affine map to the autoencoder's channels."""

    basis: Tensor
    mean: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.network = spec.create_network(spec.channel_count, spec.class_count)
        self.register_buffer("basis", torch.eye(AUTOENCODER_CHANNEL_COUNT, spec.channel_count))
        self.register_buffer("mean", torch.zeros(AUTOENCODER_CHANNEL_COUNT))

    def forward(self, x: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        """Estimate x0. Differentiable in `x` and `sigma`.

        Args:
            x: [B, *spec.latent_shape]. `(1 - sigma)·x0 + sigma·noise` for "flow", and
                `x0 + sigma·noise` for "eps".
            sigma: [B], positive.
            labels: [B], integers from 0 (unconditional) to `spec.class_count`.
        """
        output = self.run_network(self._unpack(x), sigma, labels)
        if self.spec.packed:
            output = functional.pixel_unshuffle(output, 2)
        return x - sigma[:, None, None, None] * output

    def run_network(self, x: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        """The velocity or the noise of an unpacked latent `x` [B, spec.channel_count, H, W]."""
        time = sigma
        if self.spec.prediction == "eps":
            x = x * torch.rsqrt(1 + sigma.square())[:, None, None, None]
            # Maps SD 1.5's sigmas, 0.029 to 14.6, into [0, 1].
            time = torch.log(40 * sigma) / 6.5
        output: Tensor = self.network(x, time, labels)
        return output

    def to_autoencoder_latent(self, x: Tensor) -> Tensor:
        """Convert a sampled latent [B, *spec.latent_shape] to the decoder's [B, 32, H, W]."""
        return functional.conv2d(self._unpack(x), self.basis[:, :, None, None], self.mean)

    def _unpack(self, x: Tensor) -> Tensor:
        return functional.pixel_shuffle(x, 2) if self.spec.packed else x


def load_denoiser(name: str, directory: Path | str) -> Denoiser:
    """Load `<directory>/<name>.safetensors` on the CPU, frozen. `name` is a key of `SPECS`."""
    if name not in SPECS:
        raise ValueError(f"name must be one of {list(SPECS)}, got {name!r}.")
    tensors = load_file(Path(directory) / f"{name}.safetensors")
    for scale_key in [key for key in tensors if key.endswith(".scale")]:
        key = scale_key.removesuffix(".scale")
        tensors[key] = tensors[key] * tensors.pop(scale_key)
    denoiser = Denoiser(SPECS[name])
    denoiser.load_state_dict(tensors)
    return denoiser.requires_grad_(False).eval()


def save_denoiser(denoiser: Denoiser, path: Path) -> None:
    """Write a checkpoint. A large matrix is int8, with one scale per row under `<key>.scale`."""
    tensors = {}
    for key, tensor in denoiser.state_dict().items():
        if tensor.numel() > _MIN_QUANTIZED_ELEMENT_COUNT:
            row_maxima = tensor.abs().amax(dim=list(range(1, tensor.ndim)), keepdim=True)
            scale = tensors[f"{key}.scale"] = row_maxima.clamp(min=1e-12) / 127
            tensor = torch.round(tensor / scale).char()
        tensors[key] = tensor.contiguous()
    save_file(tensors, path)
