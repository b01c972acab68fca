import numpy as np
import pytest
import torch
from PIL import Image
from torchmetrics.image.kid import poly_mmd

from benchmarks.features import read_images
from benchmarks.metrics import (
    Estimate,
    bootstrap_kid,
    compute_detail_ratio,
    compute_median_psnr,
    compute_psnr,
    compute_snr,
)

REAL, SHIFTED = torch.randn(2, 80, 12, generator=torch.Generator().manual_seed(0)).double()
SHIFTED = SHIFTED + 1


def test_kid_equals_torchmetrics():
    assert float(bootstrap_kid(REAL, SHIFTED)[0]) == pytest.approx(float(poly_mmd(REAL, SHIFTED)))


def test_kid_bootstrap_interval_is_paired():
    draws, perturbed = bootstrap_kid(REAL, SHIFTED), bootstrap_kid(REAL, SHIFTED * 1.01)
    unpaired, ratio = Estimate.from_draws(draws), Estimate.from_draws(perturbed / draws)
    assert unpaired.low < 0.95 * unpaired.value < 1.05 * unpaired.value < unpaired.high
    assert 1 < ratio.low < ratio.value < ratio.high < 1.06


def test_median_psnr_ignores_an_outlier():
    images = REAL.view(3, 20, 16)
    assert compute_median_psnr(
        images + torch.tensor([0.002, 0.02, 2]).view(3, 1, 1), images
    ) == pytest.approx(40, 1e-4)


def test_directory_and_an_npz_give_the_same_images(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    np.savez(tmp_path / "a.npz", images=images)
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index}.PNG")
    assert torch.equal(read_images(tmp_path, 9), read_images(tmp_path / "a.npz", 9))


def test_snr_and_psnr_are_per_image_and_nan_is_the_worst_snr():
    reference = torch.full((3, 1, 4, 4), 0.1, dtype=torch.float64)
    samples = reference + torch.tensor([0.01, 0.001, torch.nan]).view(3, 1, 1, 1)
    assert compute_snr(samples, reference).tolist() == pytest.approx([20, 40, -torch.inf])
    assert compute_psnr(samples, reference)[:2].tolist() == pytest.approx([40, 60])


def test_detail_ratio_measures_only_the_finest_band():
    images = REAL.view(2, 3, 10, 16)
    coarse = SHIFTED.view(2, 3, 10, 16)[..., :5, :8].repeat_interleave(2, 2).repeat_interleave(2, 3)
    assert compute_detail_ratio(0.7 * images + coarse, images).tolist() == pytest.approx([0.7] * 2)
