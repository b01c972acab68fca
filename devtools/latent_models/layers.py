"""Layers that the DiT and the UNet share. Attribute names are the checkpoints' keys."""

import torch
from torch import Tensor, nn
from torch.nn import functional

HEAD_WIDTH = 64
_TIME_FREQUENCY_COUNT = 64


def zero_parameters(layer: nn.Module) -> nn.Module:
    """Zero a residual branch's last layer, so that its block starts as the identity."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.zero_()
    return layer


class ConditionEmbedding(nn.Module):
    """Maps a time [B] in [0, 1] and labels [B] to [B, width]. Label 0 is unconditional."""

    frequencies: Tensor

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        frequencies = torch.logspace(-1, 2.3, _TIME_FREQUENCY_COUNT)
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.time = nn.Sequential(
            nn.Linear(2 * _TIME_FREQUENCY_COUNT, width), nn.SiLU(), nn.Linear(width, width)
        )
        self.label = nn.Embedding.from_pretrained(
            0.1 * torch.randn(class_count + 1, width), freeze=False
        )

    def forward(self, time: Tensor, labels: Tensor) -> Tensor:
        phases = torch.outer(time, self.frequencies)
        fourier_features = torch.hstack([phases.cos(), phases.sin()])
        return functional.silu(self.time(fourier_features) + self.label(labels))


class SelfAttention(nn.Module):
    """Multi-head attention on [B, N, width], with RMS-normalised queries and keys."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.output = zero_parameters(nn.Linear(width, width, bias=False))

    def forward(self, tokens: Tensor, rotation: Tensor | None = None) -> Tensor:
        """`rotation` is the rotary embedding: cosines and sines, [2, N, HEAD_WIDTH / 2]."""
        heads = self.qkv(tokens).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
        query, key, value = heads.chunk(3, dim=1)
        attended = functional.scaled_dot_product_attention(
            _normalize_and_rotate(query, rotation), _normalize_and_rotate(key, rotation), value
        )
        projected: Tensor = self.output(attended.transpose(1, 2).reshape(tokens.shape))
        return projected


def _normalize_and_rotate(heads: Tensor, rotation: Tensor | None) -> Tensor:
    heads = functional.rms_norm(heads, [HEAD_WIDTH], eps=1e-6)
    if rotation is None:
        return heads
    cosine, sine = rotation
    real, imaginary = heads.chunk(2, dim=-1)
    return torch.cat([real * cosine - imaginary * sine, real * sine + imaginary * cosine], dim=-1)
