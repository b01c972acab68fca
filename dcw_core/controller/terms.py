"""The five terms that the controller weights, and their statistics in each Haar band.

Tensors are [batch, planes, height, width], or [batch, term, planes, height, width] for all terms.
The planes are a latent's channels and frames, flattened.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

TERM_NAMES = ("noise", "first difference", "second difference", "third difference", "prediction")
BAND_FEATURE_COUNT = 19
# The samples that one level averages: (2, 2) for images, and (1, 2) for audio.
BlockShape = tuple[int, int]


def update_differences(
    denoised: Tensor, history: Sequence[Tensor], history_scales: Tensor
) -> list[Tensor]:
    """Return `denoised`, followed by as many of its three backward differences as exist.

    Args:
        denoised: This step's prediction.
        history: The previous step's result, or nothing in the first step.
        history_scales: [batch, 2], from `StepFeatures`.
    """
    differences = [denoised, denoised - history[0]] if history else [denoised]
    for previous, scale in zip(history[1:3], history_scales.T[..., None, None, None], strict=False):
        differences.append(torch.addcmul(differences[-1], previous, scale, value=-1))
    return differences


def stack_terms(noise: Tensor, differences: Sequence[Tensor]) -> Tensor:
    """Stack the terms in the order of `TERM_NAMES`. A missing difference is 0."""
    missing = [noise.new_zeros(()).expand_as(noise)] * (4 - len(differences))
    return torch.stack([noise, *differences[1:], *missing, differences[0]], 1)


def build_pyramid(terms: Tensor, block: BlockShape, level_count: int) -> list[Tensor]:
    """Return `terms`, followed by its low band at each level. Sizes must divide evenly."""
    pyramid = [terms]
    for _ in range(level_count):
        low = pyramid[-1]
        if block[0] == 2:
            low = torch.add(*low.unflatten(-2, (-1, 2)).unbind(-2))
        pyramid.append(torch.add(*low.unflatten(-1, (-1, 2)).unbind(-1)) / (block[0] * block[1]))
    return pyramid


def get_band_features(pyramid: Sequence[Tensor]) -> Tensor:
    """Return the terms' cosines and norm ratios, as [batch, band, BAND_FEATURE_COUNT].

    The finest band is first. A last, additional band is the whole signal.
    """
    flat = [level.detach().flatten(2) for level in pyramid]
    low_grams = torch.stack([level @ level.mT / level.shape[2] for level in flat], 1)
    # The bands are orthogonal, so a band's inner products are the difference of two levels'.
    gram = torch.cat([-low_grams.diff(dim=1), low_grams[:, -1:], low_grams[:, :1]], 1)
    # The floor is that difference's rounding error.
    floor = 1e-5 * gram[:, -1:].diagonal(dim1=2, dim2=3) + 1e-20
    power = gram.diagonal(dim1=2, dim2=3).clamp(min=0) + floor
    norms = power.sqrt()
    cosines = gram / (norms[..., None] * norms[..., None, :])
    # The previous step's first and second difference are differences of this step's.
    current_power, next_order_power = power[..., 1:3], power[..., 2:4]
    inner_product = gram.diagonal(1, dim1=2, dim2=3)[..., 1:3]
    previous_power = (current_power + next_order_power - 2 * inner_product).clamp(min=0)
    previous_power = previous_power + floor[..., 1:3]
    lag_cosines = (current_power - inner_product) / (current_power.sqrt() * previous_power.sqrt())
    upper_triangle = [cosines.diagonal(offset, dim1=2, dim2=3) for offset in range(1, 5)]
    numerators = torch.cat([power[..., :4], power[..., 1:2], previous_power], 2)
    denominators = torch.cat([power[..., 4:], power[..., :3], power[..., 4:], current_power], 2)
    ratios = 3 * torch.tanh((numerators.log() - denominators.log()) / 8)
    return torch.cat([torch.cat([*upper_triangle, lag_cosines], 2).clamp(-1, 1), ratios], 2)


def sum_weighted_bands(pyramid: Sequence[Tensor], weights: Tensor, block: BlockShape) -> Tensor:
    """Return `Σ_band P_band(Σ_term weights[:, band, term] · term)`.

    The bands sum to the signal, so each level gets its weights less those of the finer level.
    """
    increments = weights.diff(dim=1, prepend=torch.zeros_like(weights[:, :1])).split(1, 1)
    total: Tensor
    *finer, total = (
        (increment @ level.flatten(2)).view_as(level[:, 0])
        for increment, level in zip(increments, pyramid, strict=True)
    )
    for level in reversed(finer):
        total = level + F.interpolate(total, scale_factor=block)
    return total
