"""The controller's inputs that depend only on a run's sigmas and sampler.

A noise level is the angle atan(σ / α) of a state `α·x0 + σ·noise`: π/2 for pure noise and 0 for a
clean sample. It means the same on eps, v and flow models.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

STEP_FEATURE_COUNT = 16
# A step that is much longer than those before it must not magnify their differences without limit.
_MAX_EXTRAPOLATION = 2.5
_QUADRATURE_POINT_COUNT = 16


class StepFeatures(NamedTuple):
    """One step of each run in a batch.

    Attributes:
        features: [batch, STEP_FEATURE_COUNT], the network's input.
        history_scales: [batch, 2]. They rescale the previous step's first and second difference
            to this step's spacing, as in a variable-step Adams method.
        term_scales: [batch, 5], the factor on the network's output for each term. Outputs of 1
            for the three differences give the fourth-order Adams-Bashforth step.
    """

    features: Tensor
    history_scales: Tensor
    term_scales: Tensor


def compute_step_features(angles: Tensor, noise_retention: Tensor) -> StepFeatures:
    """Return the features of all steps. Each field has the step as an additional first axis.

    Args:
        angles: [batch, steps + 1], decreasing, in radians.
        noise_retention: [batch, steps], the fraction of the state's noise that each step keeps.
            It is 1 for a deterministic sampler.
    """
    step_count = noise_retention.shape[1]
    lengths = (angles[:, :-1] - angles[:, 1:]).clamp(min=1e-6)
    padded = torch.cat([lengths[:, :1].expand(-1, 3), lengths, lengths[:, -1:]], 1)
    # The lengths of the steps at lags 3 to 1, of the step itself, and of the next.
    lag3, lag2, lag1, length, next_length = padded.unfold(1, 5, 1).unbind(2)
    index = torch.arange(step_count, device=angles.device).expand_as(length)
    has_history = [(index >= count).to(length) for count in (1, 2, 3)]
    start, end = angles[:, :-1], angles[:, 1:]

    first_scale = lag1 / lag2
    second_scale = first_scale * (lag1 + lag2) / (lag2 + lag3)
    history_scales = torch.stack([first_scale, second_scale], 2).clamp(max=_MAX_EXTRAPOLATION)

    # The mean of each Newton polynomial over the step.
    distance = start[..., None] - _get_quadrature_angles(start, end)
    polynomial, offset, adams_weights = torch.ones_like(distance), torch.zeros_like(length), []
    for lag_length, available in zip((lag1, lag2, lag3), has_history, strict=True):
        polynomial = polynomial * (distance + offset[..., None]) / (offset + lag_length)[..., None]
        offset = offset + lag_length
        adams_weights.append(available * polynomial.mean(2).clamp(max=_MAX_EXTRAPOLATION))
    # Noise that the step to σ = 0 adds stays in the image, so that step adds none.
    term_scales = [0.5 * length * (end > 0), *adams_weights, 0.3 * length]

    next_end = torch.cat([end[:, 1:], end[:, -1:]], 1)
    features = [
        2 * start - math.pi / 2,
        2 * end - math.pi / 2,
        length.log() / 2 + 1,
        *(torch.tanh((other / length).log() / 2) * 2 for other in (lag2, lag1, next_length)),
        2 * end / start - 1,
        2 * next_end / end.clamp(min=1e-6) - 1,
        2 * start.cos() / end.cos().clamp(min=1e-6) - 1,
        *(1 - available for available in has_history),
        (index == step_count - 1).to(length),
        (end == 0).to(length),
        2 * (1 - noise_retention),
        2 * (1 - torch.cat([noise_retention[:, :1], noise_retention[:, :-1]], 1)),
    ]
    fields = torch.stack(features, 2), history_scales, torch.stack(term_scales, 2)
    return StepFeatures(*(field.transpose(0, 1) for field in fields))


def _get_quadrature_angles(start: Tensor, end: Tensor) -> Tensor:
    """Angles at even intervals of α / σ, over which an exact step averages the prediction."""
    count = _QUADRATURE_POINT_COUNT
    fractions = (torch.arange(count, device=start.device) + 0.5) / count
    start, end = start[..., None], end[..., None]
    cosine = torch.lerp(start.cos() * end.sin(), end.cos() * start.sin(), fractions.to(start))
    return torch.atan2(start.sin() * end.sin(), cosine)
