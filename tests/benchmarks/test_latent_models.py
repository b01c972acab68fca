from dataclasses import replace

import pytest
import torch

from benchmarks.metrics import compute_snr
from benchmarks.run_config import Correction, Patch, RunConfig
from benchmarks.sampling import sample_run
from devtools.latent_models.networks import SPECS, Denoiser, load_denoiser, save_denoiser
from devtools.latent_models.train import fit_latent_space, train_denoiser
from support.assertions import is_changed

LATENTS = torch.randn(8, 32, 18, 18, generator=torch.Generator().manual_seed(0))
LATENTS = LATENTS * torch.linspace(0.5, 3, 32).view(-1, 1, 1) + 1


@pytest.mark.parametrize("name", SPECS)
def test_checkpoint_retains_the_weights_to_eight_bits(name, tmp_path):
    denoiser = Denoiser(SPECS[name])
    save_denoiser(denoiser, tmp_path / f"{name}.safetensors")
    loaded = load_denoiser(name, tmp_path).state_dict()
    torch.testing.assert_close(loaded, denoiser.state_dict(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", SPECS)
def test_latent_space_has_unit_variance(name):
    whitened = fit_latent_space(Denoiser(SPECS[name]), LATENTS)
    deviations, means = torch.std_mean(whitened, dim=(0, 2, 3))
    assert deviations.tolist() == pytest.approx([1] * SPECS[name].channel_count, abs=1e-3)
    assert means.abs().max() < 1e-3


def test_packed_latent_round_trips_to_the_autoencoder_latent():
    denoiser = Denoiser(SPECS["flowers-dit"])
    packed = torch.pixel_unshuffle(fit_latent_space(denoiser, LATENTS), 2)
    torch.testing.assert_close(denoiser.to_autoencoder_latent(packed), LATENTS, rtol=0, atol=1e-4)


def test_training_updates_the_convolutions(model_directory, monkeypatch):
    monkeypatch.setattr("devtools.latent_models.train.BATCH_SIZE", 2)
    denoiser = load_denoiser("scenes-unet", model_directory).requires_grad_()
    layers = denoiser.network.input, denoiser.network.encoder[0][0].first
    before = [layer.weight.clone() for layer in layers]
    train_denoiser(denoiser, LATENTS[:, :8], torch.ones(8, dtype=torch.long), seconds=0.05)
    assert list(map(is_changed, (layer.weight for layer in layers), before)) == [True, True]


def test_embedded_guidance_at_cfg_1_equals_cfg(environment):
    config = RunConfig("flowers-dit", 4.0, seed=0, image_count=2, steps=2)
    # Without any DCW node, `sample_run` would substitute the model with CFG.
    skipped = replace(config, correction=Correction(model_kind="distilled"))
    embedded = sample_run(replace(skipped, model="flowers-dit-embedded"), environment).samples
    assert compute_snr(embedded, sample_run(config, environment).samples).min() > 90
    unguided = sample_run(replace(config, guidance=1.0), environment).samples
    assert is_changed(embedded, unguided)
    assert compute_snr(embedded, unguided).max() < 70


def test_pag_changes_the_unet_result(environment):
    config = RunConfig("scenes-unet", 1.0, seed=0, image_count=1, steps=2)
    perturbed = sample_run(replace(config, patch=Patch("PAG", (3.0,))), environment).samples
    baseline = sample_run(config, environment).samples
    assert is_changed(perturbed, baseline)
    assert compute_snr(perturbed, baseline).max() < 90
