"""A UNet with three resolutions, additive skip connections, and attention in the lower two."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from .layers import ConditionEmbedding, SelfAttention, zero_parameters

_EMBEDDING_WIDTH = 256
_GROUP_COUNT = 8


class ResidualBlock(nn.Module):
    def __init__(self, width: int, has_attention: bool) -> None:
        super().__init__()
        self.first = _create_convolution(width, width)
        self.second = zero_parameters(_create_convolution(width, width))
        self.modulation = zero_parameters(nn.Linear(_EMBEDDING_WIDTH, 2 * width))
        self.attention = SelfAttention(width) if has_attention else None

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding).view(len(x), 2, -1, 1, 1).unbind(1)
        hidden = _normalize(self.first(functional.silu(_normalize(x))))
        x = x.add(self.second(functional.silu(torch.addcmul(shift, hidden, 1 + scale))))
        if self.attention is None:
            return x
        attended: Tensor = self.attention(_normalize(x).flatten(2).transpose(1, 2))
        return x + attended.transpose(1, 2).reshape_as(x)


class Stage(nn.ModuleList):
    """The two residual blocks of one resolution."""

    def __init__(self, width: int, has_attention: bool) -> None:
        super().__init__([ResidualBlock(width, has_attention) for _ in range(2)])

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        for block in self:
            x = block(x, embedding)
        return x


class UNet(nn.Module):
    """Maps a latent [B, channel_count, H, W] to the same shape. H and W are multiples of 4."""

    def __init__(self, channel_count: int, class_count: int, width: int) -> None:
        super().__init__()
        stages = [(width, False), (2 * width, True), (2 * width, True)]
        transitions = list(pairwise(stage_width for stage_width, _ in stages))
        self.conditioning = ConditionEmbedding(_EMBEDDING_WIDTH, class_count)
        self.input = _create_convolution(channel_count, width)
        self.encoder = nn.ModuleList([Stage(*stage) for stage in stages])
        self.down = nn.ModuleList([nn.Conv2d(fine, coarse, 2, 2) for fine, coarse in transitions])
        self.up = nn.ModuleList([nn.Conv2d(coarse, fine, 1) for fine, coarse in transitions])
        self.decoder = nn.ModuleList([Stage(*stage) for stage in stages])
        self.output = zero_parameters(_create_convolution(width, channel_count))

    def forward(self, x: Tensor, time: Tensor, labels: Tensor) -> Tensor:
        hidden = self._run_level(0, self.input(x), self.conditioning(time, labels))
        output: Tensor = self.output(functional.silu(_normalize(hidden)))
        return output

    def _run_level(self, level: int, x: Tensor, embedding: Tensor) -> Tensor:
        """Encode at resolution `level`, add the result of the coarser levels, and decode."""
        x = self.encoder[level](x, embedding)
        if level < len(self.down):
            coarse = self._run_level(level + 1, self.down[level](x), embedding)
            x = x + functional.interpolate(self.up[level](coarse), scale_factor=2)
        decoded: Tensor = self.decoder[level](x, embedding)
        return decoded


def _create_convolution(input_width: int, output_width: int) -> nn.Conv2d:
    return nn.Conv2d(input_width, output_width, kernel_size=3, padding=1)


def _normalize(x: Tensor) -> Tensor:
    return functional.group_norm(x, _GROUP_COUNT)
