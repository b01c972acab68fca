"""Per-image random draws, from torch's global generator."""

import math

import torch
from torch import Tensor


def draw_uniform(batch_size: int, low: float, high: float) -> Tensor:
    return low + (high - low) * torch.rand(batch_size)


def draw_log_uniform(batch_size: int, low: float, high: float) -> Tensor:
    return draw_uniform(batch_size, math.log(low), math.log(high)).exp()


def draw_flags(batch_size: int, probability: float) -> Tensor:
    return torch.rand(batch_size) < probability


def broadcast_per_image(values: Tensor) -> Tensor:
    """[batch] as [batch, 1, 1, 1]."""
    return values.view(-1, 1, 1, 1)
