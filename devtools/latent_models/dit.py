"""A diffusion transformer: 2×2 patches, axial rotary positions, and one shared modulation."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .layers import HEAD_WIDTH, ConditionEmbedding, SelfAttention, zero_parameters

# Scale, shift and gate for attention, then for the MLP.
_BLOCK_MODULATION_COUNT = 6


class TransformerBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(_BLOCK_MODULATION_COUNT, width))
        self.attention = SelfAttention(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(approximate="tanh"),
            zero_parameters(nn.Linear(4 * width, width, bias=False)),
        )

    def forward(self, tokens: Tensor, modulation: Tensor, rotation: Tensor) -> Tensor:
        for_attention, for_mlp = (modulation + self.offset).chunk(2, dim=1)
        attended = self.attention(_modulate(tokens, for_attention), rotation)
        tokens = torch.addcmul(tokens, attended, 1 + for_attention[:, 2:])
        return torch.addcmul(tokens, self.mlp(_modulate(tokens, for_mlp)), 1 + for_mlp[:, 2:])


class DiT(nn.Module):
    """Maps a latent [B, channel_count, H, W] with even H and W to a tensor of the same shape."""

    def __init__(self, channel_count: int, class_count: int, width: int, depth: int) -> None:
        super().__init__()
        self.conditioning = ConditionEmbedding(width, class_count)
        # The last two vectors are the output layer's scale and shift.
        self.modulation = zero_parameters(nn.Linear(width, (_BLOCK_MODULATION_COUNT + 2) * width))
        self.input = nn.Linear(4 * channel_count, width)
        self.blocks = nn.ModuleList([TransformerBlock(width) for _ in range(depth)])
        self.output = zero_parameters(nn.Linear(width, 4 * channel_count))

    def forward(self, x: Tensor, time: Tensor, labels: Tensor) -> Tensor:
        patches = functional.pixel_unshuffle(x, 2)
        tokens = self.input(patches.flatten(2).transpose(1, 2))
        modulation = self.modulation(self.conditioning(time, labels))
        for_blocks, for_output = modulation.view(len(x), -1, tokens.shape[-1]).split(
            _BLOCK_MODULATION_COUNT, dim=1
        )
        rotation = _compute_rotation(patches.shape[2], patches.shape[3], x.device)
        for block in self.blocks:
            tokens = block(tokens, for_blocks, rotation)
        tokens = self.output(_modulate(tokens, for_output))
        return functional.pixel_shuffle(tokens.transpose(1, 2).reshape(patches.shape), 2)


def _modulate(tokens: Tensor, modulation: Tensor) -> Tensor:
    """Adaptive layer norm. Rows 0 and 1 of `modulation` [B, K, width] are scale and shift."""
    normalized = functional.layer_norm(tokens, tokens.shape[-1:])
    return torch.addcmul(modulation[:, 1:2], normalized, 1 + modulation[:, :1])


def _compute_rotation(row_count: int, column_count: int, device: torch.device) -> Tensor:
    """Cosines and sines [2, N, HEAD_WIDTH / 2]: half for a token's row, half for its column."""
    positions = torch.cartesian_prod(
        torch.arange(row_count, device=device), torch.arange(column_count, device=device)
    )
    frequencies = torch.logspace(0.2, -1.8, HEAD_WIDTH // 4, device=device)
    phases = (positions.unsqueeze(-1) * frequencies).flatten(1)
    return torch.stack([phases.cos(), phases.sin()])
