"""Which of a run's own sigmas to keep, when it takes fewer steps."""

import math
from collections.abc import Collection, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..conditions import Conditions
from .network import Controller, load_controller

# With fewer steps, no correction comes near the reference solution.
MIN_STEP_COUNT = 5
_MAX_LOG_DENSITY = 3.0


def select_steps(
    sigmas: Sequence[float],
    conditions: Conditions,
    noise_retention: Sequence[float],
    speedup: float,
    boundary_indices: Collection[int] = (),
) -> list[int]:
    """Return the increasing indices of the sigmas to keep, the first and the last among them.

    Keeping the run's own values respects its shift, and suits guiders that look σ up in a list.

    Args:
        sigmas: The run's decreasing sigmas.
        conditions: The model's parametrisation.
        noise_retention: One value per step, from the sampler's profile.
        speedup: The factor by which to reduce the steps.
        boundary_indices: Where the prediction is discontinuous. Each segment between two is
            subsampled by itself, to no fewer than `MIN_STEP_COUNT` steps.
    """
    angles = torch.tensor([[conditions.get_noise_angle(sigma) for sigma in sigmas]])
    controller, retention = load_controller(angles.device), torch.tensor([noise_retention])
    indices = [0]
    for first, last in pairwise(sorted({0, *boundary_indices, len(sigmas) - 1})):
        count = last - first
        step_count = min(max(get_reduced_step_count(count, speedup), MIN_STEP_COUNT), count)
        segment = angles[:, first : last + 1], retention[:, first:last]
        positions = get_step_positions(controller, *segment, step_count)
        indices += (first + round_positions(positions, count)[0, 1:]).tolist()
    return indices


def get_reduced_step_count(original_count: int, speedup: float) -> int:
    """Round down, so that the speedup is reached. 33 / 1.1 is just under 30 in floating point."""
    return int(original_count / speedup + 1e-6)


def get_step_positions(
    controller: Controller, angles: Tensor, noise_retention: Tensor, step_count: int
) -> Tensor:
    """Warp the original step indices, so that each new step holds an equal part of a density.

    Args:
        controller: Its `placement` network gives each original step's density.
        angles: [batch, original steps + 1], decreasing, in radians.
        noise_retention: [batch, original steps], as for `compute_step_features`.
        step_count: How many steps to keep.

    Returns:
        Fractional indices into `angles`, as [batch, step_count + 1], from the first to the last.
    """
    original_count = noise_retention.shape[1]
    start, end = angles[:, :-1], angles[:, 1:]
    index = torch.arange(original_count, device=angles.device).expand_as(start)
    features = [
        2 * start - math.pi / 2,
        ((start - end).clamp(min=1e-6) * original_count).log(),
        (start + end).log() / 2,
        4 * (index + 0.5) / original_count - 2,
        2 * torch.exp(-index * step_count / original_count),
        torch.full_like(start, math.log(step_count / 8)),
        (1 - noise_retention).mean(1, keepdim=True).sqrt().expand_as(start),
        (angles[:, :1] - 1).expand_as(start),
        angles[:, -1:].expand_as(start),
    ]
    outputs = controller.placement(torch.stack(features, 2))[..., 0]
    density = (_MAX_LOG_DENSITY * torch.tanh(outputs / _MAX_LOG_DENSITY)).softmax(1)[:, None]
    quantiles = torch.linspace(0, 1, step_count + 1, device=angles.device)[:, None]
    positions: Tensor = ((quantiles - density.cumsum(2)) / density + 1).clamp(0, 1).sum(2)
    return positions


def round_positions(positions: Tensor, original_count: int) -> Tensor:
    """Return the nearest strictly increasing indices, as [batch, steps + 1]."""
    minimum = torch.arange(positions.shape[1], device=positions.device)
    skipped = (positions.round().long() - minimum).cummax(1).values
    return minimum + skipped.clamp(0, original_count + 1 - positions.shape[1])
