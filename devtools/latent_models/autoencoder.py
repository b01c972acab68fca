"""TAEF2, Ollin Boer Bohan's tiny autoencoder for FLUX.2's latent space. Its weights are MIT."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from .networks import AUTOENCODER_CHANNEL_COUNT

_WIDTH = 64


class _SoftClip(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.div(3).tanh().mul(3)


class _ResidualBlock(nn.Module):
    """Attribute names and layer indices are the checkpoints' keys."""

    def __init__(self, is_at_latent_resolution: bool) -> None:
        super().__init__()
        layers = [layer for _ in range(3) for layer in (_create_convolution(), nn.ReLU())]
        self.conv = nn.Sequential(*layers[:-1])
        self.pool = _create_normalized_branch() if is_at_latent_resolution else None

    def forward(self, x: Tensor) -> Tensor:
        if self.pool is not None:
            x = self.pool(x).add_(x)
        return torch.relu(self.conv(x).add_(x))


def load_encoder(directory: Path) -> nn.Module:
    """A frozen network from images [B, 3, H, W] in [0, 1] to latents [B, 32, H/8, W/8]."""
    layers: list[nn.Module] = [_create_convolution(input_width=3), _ResidualBlock(False)]
    for level in (1, 2, 3):
        layers.append(_create_convolution(stride=2, bias=False))
        layers.extend(_ResidualBlock(level == 3) for _ in range(3))
    layers.append(_create_convolution(output_width=AUTOENCODER_CHANNEL_COUNT))
    return _load_layers(layers, directory / "taef2-encoder.safetensors")


def load_decoder(directory: Path) -> nn.Module:
    """A frozen network from latents [B, 32, H, W] to images [B, 3, 8H, 8W], about in [0, 1]."""
    layers = [_SoftClip(), _create_convolution(input_width=AUTOENCODER_CHANNEL_COUNT), nn.ReLU()]
    for level in (3, 2, 1):
        layers.extend(_ResidualBlock(level == 3) for _ in range(3))
        layers += [nn.Upsample(scale_factor=2), _create_convolution(bias=False)]
    layers += [_ResidualBlock(False), _create_convolution(output_width=3)]
    return _load_layers(layers, directory / "taef2-decoder.safetensors")


def _load_layers(layers: list[nn.Module], path: Path) -> nn.Module:
    network = nn.Sequential(*layers)
    network.load_state_dict(load_file(path))
    network.to(memory_format=torch.channels_last)
    return network.requires_grad_(False).eval()


def _create_convolution(
    input_width: int = _WIDTH, output_width: int = _WIDTH, stride: int = 1, bias: bool = True
) -> nn.Module:
    return nn.Conv2d(input_width, output_width, 3, stride, padding=1, bias=bias)


def _create_normalized_branch() -> nn.Module:
    expand = nn.Conv2d(_WIDTH, 4 * _WIDTH, 1, bias=False)
    project = nn.Conv2d(4 * _WIDTH, _WIDTH, 1, bias=False)
    return nn.Sequential(expand, nn.GroupNorm(4, 4 * _WIDTH), nn.ReLU(), project)
