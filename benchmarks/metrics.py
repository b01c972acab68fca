"""KID with a paired interval, and distances to a reference solution."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate

_RESAMPLE_COUNT = 2000


class Estimate(NamedTuple):
    """A value and its 95% bootstrap interval."""

    value: float
    low: float
    high: float

    @classmethod
    def from_draws(cls, draws: Tensor) -> "Estimate":
        low, high = draws[1:].quantile(draws.new_tensor([0.025, 0.975])).tolist()
        return cls(float(draws[0]), low, high)


def bootstrap_kid(real: Tensor, generated: Tensor) -> Tensor:
    """Unbiased KID, then its value on each bootstrap resample of the generated images.

    Both arguments are features [images, width].
    Sets of one size get the same resamples, so ratios and differences of their draws are paired.
    """
    from torchmetrics.image.kid import poly_kernel  # Slow to import.

    real, generated, count = real.double(), generated.double(), len(generated)
    indices = torch.randint(
        count, (_RESAMPLE_COUNT, count), generator=torch.Generator().manual_seed(0)
    )
    weights = torch.zeros(_RESAMPLE_COUNT, count).scatter_add_(
        1, indices, torch.ones(indices.shape)
    )
    weights = torch.cat([torch.ones(1, count), weights]).to(generated)
    # An image is never compared with itself, or with its duplicate in a resample.
    within = ((weights @ poly_kernel(generated, generated).fill_diagonal_(0)) * weights).sum(1)
    within /= count**2 - weights.square().sum(1)
    across = weights @ poly_kernel(generated, real).mean(1) / count
    among_real = poly_kernel(real, real).fill_diagonal_(0).sum() / (len(real) * (len(real) - 1))
    draws: Tensor = within - 2 * across + among_real
    return draws.cpu()


def compute_snr(samples: Tensor, reference: Tensor) -> Tensor:
    """Each image's SNR to its reference solution, in dB: [B, ...] to [B]. NaN gives -inf."""
    ratios = _mean_square(reference) / _mean_square(samples - reference)
    return (10 * ratios.log10()).nan_to_num(-torch.inf, torch.inf, -torch.inf)


def compute_psnr(images: Tensor, reference: Tensor) -> Tensor:
    """Each image's PSNR to its reference, in dB: [B, 3, H, W] in [0, 1] to [B]."""
    return -10 * _mean_square(images - reference).log10()


def compute_detail_ratio(images: Tensor, reference: Tensor) -> Tensor:
    """The RMS ratio of each image's finest Haar band to its reference's: [B, C, H, W] to [B]."""

    def measure_detail(x: Tensor) -> Tensor:
        return _mean_square(x - interpolate(avg_pool2d(x, 2), scale_factor=2)).sqrt()

    return measure_detail(images) / measure_detail(reference)


def compute_median_psnr(samples: Tensor, reference: Tensor, peak: float = 2.0) -> float:
    """The median sample's PSNR to its reference solution, in dB."""
    return float(compute_psnr(samples / peak, reference / peak).quantile(0.5))


def _mean_square(x: Tensor) -> Tensor:
    return x.double().square().flatten(1).mean(1)
