"""A batch of sampling problems, with their reference solutions."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .guidance import Guidance, Model, draw_guidance
from .randomness import broadcast_per_image, draw_flags, draw_uniform
from .sampling import Grid, build_adams_correction, sample
from .schedulers import Array, NoiseRange, draw_angles, draw_noise_range, get_reference_angles

LONG_STEP_COUNTS = (16, 20, 20, 20, 24, 28, 32, 40, 50)


@dataclass(frozen=True)
class Family:
    """A source of problems.

    Attributes:
        draw_model: Makes the model of a batch of the given size.
        shape: One latent's channels, height and width.
        kinds: The kinds of `NoiseRange` that the model can be run on.
        batch_size: Images per problem.
        reference_step_count: Steps of the reference solution.
        step_counts: The lengths of the runs to train on.
        penalizes_harm: Whether each run is also compared with Euler's, at extra cost.
    """

    draw_model: Callable[[int], Model]
    shape: tuple[int, ...]
    kinds: tuple[str, ...]
    batch_size: int
    reference_step_count: int
    step_counts: tuple[int, ...]
    penalizes_harm: bool = False


@dataclass(frozen=True)
class Problem:
    """A stochastic problem's `reference` holds only for `grid`, and for subsets of it."""

    model: Model
    guidance: Guidance
    noise_ranges: list[NoiseRange]
    start: Tensor
    reference: Tensor
    grid: Grid | None


@torch.no_grad()
def draw_problem(family: Family) -> Problem:
    size = family.batch_size
    model, is_img2img = family.draw_model(size), random.random() < 0.25
    noise_ranges = [
        draw_noise_range(family.kinds, random.uniform(0.2, 0.9) if is_img2img else 1.0)
        for _ in range(size)
    ]
    first_angles = torch.tensor([noise_range.start_angle for noise_range in noise_ranges])
    guidance = draw_guidance(first_angles, patch_probability=0.08)
    start = torch.randn(size, *family.shape)
    if is_img2img:
        rough = build_grid([get_reference_angles(NoiseRange(family.kinds[0]), 6)] * size)
        image = sample(guidance.build_denoiser(model), torch.randn_like(start), rough, None)
        start = (
            broadcast_per_image(first_angles.cos()) * image
            + broadcast_per_image(first_angles.sin()) * start
        )

    if random.random() < 0.2:
        step_count = random.choice(random.choice((family.step_counts, LONG_STEP_COUNTS)))
        substep_count = math.ceil(family.reference_step_count / step_count)
        fine = _add_noise_path(
            _subdivide(draw_grid(noise_ranges, step_count), substep_count), start
        )
        grid, order = fine.select(torch.arange(step_count + 1) * substep_count), 2
    else:
        count = family.reference_step_count
        fine = build_grid([get_reference_angles(one, count) for one in noise_ranges])
        grid, order = None, 3
    reference = sample(guidance.build_denoiser(model), start, fine, build_adams_correction(order))
    return Problem(model, guidance, noise_ranges, start, reference, grid)


def draw_grid(noise_ranges: list[NoiseRange], step_count: int) -> Grid:
    return build_grid([draw_angles(noise_range, step_count) for noise_range in noise_ranges])


def build_grid(rows: list[Array]) -> Grid:
    """The deterministic grid with one row of angles for each image."""
    angles = torch.tensor(np.stack(rows), dtype=torch.float32)
    return Grid(angles, torch.zeros_like(angles))


def _subdivide(grid: Grid, substep_count: int) -> Grid:
    size = (grid.angles.shape[1] - 1) * substep_count + 1
    angles = torch.nn.functional.interpolate(grid.angles[None], size, None, "linear", True)[0]
    return Grid(angles, torch.zeros_like(angles))


def _add_noise_path(grid: Grid, start: Tensor) -> Grid:
    """Renew the noise as ancestral and SDE samplers do: in proportion to the fall of log σ."""
    size, angles = len(start), grid.angles.clamp(2e-3, math.pi / 2 - 1e-2)
    eta = draw_uniform(size, 0.2, 1.3).where(draw_flags(size, 0.5), 1)[:, None]
    # Ancestral samplers on flow models renew less noise at high σ than those on eps models.
    flow_times = angles.sin() / (angles.sin() + angles.cos())
    blend = draw_uniform(size, -0.5, 1.5).clamp(0, 1)[:, None]
    log_retention = eta * torch.lerp(angles.tan().log(), 2 * flow_times.log(), blend)
    path = [torch.randn_like(start)]
    for retention in log_retention.diff().exp().clamp(max=1).T:
        kept = broadcast_per_image(retention)
        path.append(kept * path[-1] + (1 - kept**2).sqrt() * torch.randn_like(start))
    return Grid(grid.angles, log_retention, torch.stack(path, 1))
