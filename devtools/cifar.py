"""The pretrained pixel model `google/ddpm-cifar10-32`, as a ComfyUI model."""

from functools import cache
from typing import Any

import torch
from diffusers import UNet2DModel
from torch import Tensor

from .denoisers import create_model_from_denoiser

_BETAS = {"beta_schedule": "sqrt_linear", "linear_start": 1e-4, "linear_end": 0.02}
# Batches of this size fit in a CPU's cache.
_CPU_BATCH_SIZE = 8


@cache
def load_cifar_model(*, flow_shift: float | None = None) -> Any:
    """It is unconditional. With `flow_shift`, the same network is expressed as a flow model."""
    unet = load_cifar_unet()

    def denoise(x: Tensor, scale: Tensor, sigma: Tensor, _: Tensor) -> Tensor:
        # Pure noise is outside the network's training range, so it gets the last timestep.
        ratio = (sigma / scale.clamp(min=0)).clamp(max=float(sampling.sigma_max))
        normalized = x / torch.hypot(scale, sigma)
        timesteps = sampling.timestep(ratio.flatten())
        batch_size = _CPU_BATCH_SIZE if x.is_cpu else len(x)
        inputs = normalized.contiguous(memory_format=torch.channels_last)
        batches = zip(inputs.split(batch_size), timesteps.split(batch_size), strict=True)
        noise = torch.cat([unet(*batch).sample for batch in batches]).contiguous()
        return normalized * (1 + ratio**2).sqrt() - ratio * noise

    eps_model = create_model_from_denoiser(unet, denoise, "EPS", "ChromaRadiance", **_BETAS)
    sampling = eps_model.model.model_sampling
    if flow_shift is None:
        return eps_model
    return create_model_from_denoiser(unet, denoise, "FLOW", "ChromaRadiance", shift=flow_shift)


@cache
def load_cifar_unet() -> Any:
    unet = UNet2DModel.from_pretrained("google/ddpm-cifar10-32", low_cpu_mem_usage=False)
    return unet.eval().requires_grad_(False).to(memory_format=torch.channels_last)


def create_empty_latent(image_count: int) -> dict[str, Tensor]:
    return {"samples": torch.zeros(image_count, 3, 32, 32)}
