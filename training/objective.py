"""One training run of a problem, its loss and its gradient."""

import math
import random

import torch
import torch.nn.functional as F
from torch import Tensor

from dcw_core.controller.network import LEVEL_COUNT, Controller
from dcw_core.controller.step_placement import get_step_positions, round_positions
from dcw_core.controller.terms import build_pyramid

from .guidance import Denoise
from .problems import LONG_STEP_COUNTS, Family, Problem, draw_grid
from .randomness import broadcast_per_image, draw_flags, draw_log_uniform
from .sampling import Correction, Grid, build_learned_correction, sample

# A relative squared error of -50 dB, below which nothing is rewarded.
_ERROR_FLOOR = 1e-5
# Least squares alone blurs, so each band's RMS ratio has a penalty of its own.
_RMS_RATIO_PENALTY = 3.0
# A loss against plain Euler costs this many times what an equal gain earns.
_HARM_PENALTY = 3.0
# The penalty starts this far ahead of Euler, as a log of the squared error.
_MIN_GAIN = 0.1


def accumulate_gradient(controller: Controller, family: Family, problem: Problem) -> Tensor:
    """Add one random run's gradient to the controller's. Return each image's SNR in dB."""
    stages, positions = _draw_stages(controller, family, problem)
    level_count = controller.level_count if random.random() < 0.95 else 0  # Tokens have no bands.
    size = family.batch_size
    jitter = broadcast_per_image(draw_flags(size, 0.5) * draw_log_uniform(size, 3e-4, 5e-3))

    def run(correction: Correction | None) -> Tensor:
        x, denoise = (
            problem.start,
            _add_jitter(problem.guidance.build_denoiser(problem.model), jitter),
        )
        for grid in stages:
            x = sample(denoise, x, grid, correction)
        return x

    weights: list[Tensor] = []
    result = run(build_learned_correction(controller, level_count, weights))
    loss, error = compute_loss(result, problem.reference)
    if family.penalizes_harm:
        with torch.no_grad():
            _, baseline_error = compute_loss(run(None), problem.reference)
        loss = loss + _HARM_PENALTY * F.relu(error - baseline_error + _MIN_GAIN)
    for outputs in (*weights, *positions):
        outputs.register_hook(_clip_per_image)
    loss.sum().backward()
    return error.detach() * -10 / math.log(10)


def compute_loss(result: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's loss, and the log of its relative squared error, both as [batch]."""
    pyramid = build_pyramid(
        torch.stack([result - reference, result, reference], 1), (2, 2), LEVEL_COUNT
    )
    low_power = torch.stack([level.square().mean((2, 3, 4)) for level in pyramid], 2)
    power = -F.pad(low_power, (0, 1)).diff() + 1e-5 * low_power[..., :1] + 1e-12
    error, result_power, reference_power = power.unbind(1)
    band_error = (error / reference_power + _ERROR_FLOOR).log().mean(1)
    total_error = (error.sum(1) / reference_power.sum(1) + _ERROR_FLOOR).log()
    log_ratio = (result_power / reference_power).log() / 2
    ratio_loss = F.smooth_l1_loss(
        log_ratio, torch.zeros_like(log_ratio), reduction="none", beta=0.02
    )
    return (band_error + total_error) / 2 + _RMS_RATIO_PENALTY * ratio_loss.mean(1), total_error


def _draw_stages(
    controller: Controller, family: Family, problem: Problem
) -> tuple[list[Grid], list[Tensor]]:
    """Return a whole run or the two stages of a split one, and any learned step positions."""
    grid, is_thinned = problem.grid, random.random() < 0.4
    if grid is None:
        step_counts = LONG_STEP_COUNTS if is_thinned else family.step_counts
        grid = draw_grid(problem.noise_ranges, random.choice(step_counts))
    count = grid.angles.shape[1] - 1
    stages = [grid]
    if count >= 8 and random.random() < 0.12:
        boundary = random.randint(count // 4, count - count // 4)
        stages = [
            grid.select(torch.arange(a, b + 1)) for a, b in ((0, boundary), (boundary, count))
        ]
    if count < min(LONG_STEP_COUNTS) or not (is_thinned or count > max(family.step_counts)):
        return stages, []
    kept_count = random.choice([one for one in family.step_counts if 1.5 * one <= count])
    thinned = [_thin(controller, stage, count / kept_count) for stage in stages]
    return [stage for stage, _ in thinned], [positions for _, positions in thinned]


def _thin(controller: Controller, grid: Grid, speedup: float) -> tuple[Grid, Tensor]:
    """The angles are rounded to the grid, and have the gradient of the unrounded positions."""
    count = grid.angles.shape[1] - 1
    positions = get_step_positions(
        controller, grid.angles, grid.noise_retention, max(2, round(count / speedup))
    )
    indices = round_positions(positions, count)
    slopes = F.pad((grid.angles[:, 2:] - grid.angles[:, :-2]) / 2, (1, 1)).gather(1, indices)
    thinned = grid.select(indices)
    angles = thinned.angles + slopes * (positions - positions.detach())
    return thinned._replace(angles=angles), positions


def _add_jitter(denoise: Denoise, size: Tensor) -> Denoise:
    """The rounding error of a half-precision network, which differences magnify."""

    def jittered(x: Tensor, angle: Tensor) -> Tensor:
        noise_level = broadcast_per_image(angle.sin() / (angle.cos() + 0.3)).detach()
        return torch.addcmul(denoise(x, angle), size * noise_level, torch.randn_like(x))

    return jittered


def _clip_per_image(gradient: Tensor) -> Tensor:
    """One chaotic trajectory must not dominate an update."""
    gradient = gradient.nan_to_num(0, 0, 0)
    norms = gradient.flatten(1).norm(dim=1)
    factors = (2 * norms.median() / (norms + 1e-12)).clamp(max=1)
    return gradient.mul(factors.view(-1, *[1] * (gradient.ndim - 1)))
