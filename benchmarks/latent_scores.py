"""Scores a run of a latent model against the reference solution from the same noise."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from devtools.latent_models.autoencoder import load_decoder

from .cache import hash_bytes
from .environment import Environment
from .features import DEVICE, extract_features
from .metrics import compute_detail_ratio, compute_psnr, compute_snr
from .models import load_model
from .run_config import RunConfig
from .sampling import sample_reference, sample_run

IMAGE_COUNT = 16
REFERENCE_CALLS = 48


@dataclass(frozen=True)
class LatentScorer:
    """Every score is the mean over a run's images."""

    environment: Environment

    def get_reference(self, config: RunConfig) -> Tensor:
        """All deterministic runs with one model and patch share a reference solution."""
        if config.is_stochastic:
            sigmas = sample_run(config, self.environment).sigmas
            return sample_reference(config, sigmas, self.environment, REFERENCE_CALLS)
        patcher = load_model(config.model, self.environment.model_directory).patcher
        sigmas = [float(patcher.get_model_object("model_sampling").sigma_max), 0.0]
        full_batch = replace(config, image_count=IMAGE_COUNT)
        reference = sample_reference(full_batch, sigmas, self.environment, REFERENCE_CALLS)
        return reference[: config.image_count]

    def measure_snr(self, config: RunConfig) -> float:
        samples = sample_run(config, self.environment).samples
        return float(compute_snr(samples, self.get_reference(config)).mean())

    def measure_images(self, config: RunConfig) -> tuple[float, float, float]:
        """The decoded images' PSNR in dB, DINOv2 cosine distance, and fine-detail ratio."""
        samples = sample_run(config, self.environment).samples
        images, features = self.decode(config, samples)
        reference, reference_features = self.decode(config, self.get_reference(config))
        return (
            float(compute_psnr(images, reference).mean()),
            float(1 - torch.cosine_similarity(features, reference_features).mean()),
            float(compute_detail_ratio(images, reference).mean()),
        )

    def decode(self, config: RunConfig, samples: Tensor) -> tuple[Tensor, Tensor]:
        """Images [B, 3, 128, 128] in [0, 1], and their DINOv2 features."""
        directory = self.environment.model_directory
        model = load_model(config.model, directory)

        @torch.inference_mode()
        def decode_samples() -> tuple[Tensor, Tensor]:
            denoiser = model.patcher.model.diffusion_model.network
            latents = denoiser.to_autoencoder_latent(samples.to(denoiser.mean)).to(DEVICE)
            decoder = _load_cached_decoder(directory)
            images = torch.cat([decoder(latent) for latent in latents.split(1)]).clamp(0, 1).cpu()
            return images.half(), extract_features(images, "dinov2")

        key = "decoded", model.version, hash_bytes([samples.numpy().tobytes()])
        images, features = self.environment.cache.get_or_compute(key, decode_samples)
        return images.float(), features


@cache
def _load_cached_decoder(directory: Path) -> torch.nn.Module:
    return load_decoder(directory).to(DEVICE)
