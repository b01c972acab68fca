"""The trained networks that the controller learns from, as problem families."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from devtools.latent_models.networks import load_denoiser

from .guidance import Model
from .problems import Family
from .randomness import broadcast_per_image
from .schedulers import get_log_sigmas

NETWORK_NAMES = ("flowers-dit", "scenes-unet", "cifar")
_STEP_COUNTS = (4, 5, 5, 5, 6, 6, 6, 7, 8, 10, 10)
# Smaller layers, the first and the last among them, stay in fp32.
_MIN_BFLOAT16_WEIGHT_COUNT = 35_000
# (state, angle, labels) to the prediction. Label 0 is unconditional.
Predict = Callable[[Tensor, Tensor, Tensor], Tensor]


def load_family(name: str, model_directory: Path, device: torch.device) -> Family:
    """Load one of `NETWORK_NAMES`. Only the network runs on `device`."""
    if name == "cifar":
        model = _load_cifar_model(device)
        return Family(lambda _: model, (3, 32, 32), ("ddpm", "ddpm", "flow"), 1, 40, _STEP_COUNTS)
    denoiser = load_denoiser(name, model_directory).to(device)
    _use_bfloat16(denoiser)
    spec = denoiser.spec
    is_flow, patch_size = spec.prediction == "flow", 1 + spec.packed

    def predict(x: Tensor, angle: Tensor, labels: Tensor) -> Tensor:
        scale = angle.cos() + is_flow * angle.sin()
        state = F.pixel_unshuffle(x / broadcast_per_image(scale), patch_size)
        denoised = denoiser(*(one.to(device) for one in (state, angle.sin() / scale, labels)))
        return F.pixel_shuffle(denoised.cpu(), patch_size)

    draw_model = partial(_draw_prompts, predict, spec.class_count)
    kinds = ("flow",) if is_flow else ("sd",)
    return Family(draw_model, (spec.channel_count, 16, 16), kinds, 4, 48, _STEP_COUNTS)


def _draw_prompts(predict: Predict, class_count: int, batch_size: int) -> Model:
    labels, other_labels = torch.randint(1, class_count + 1, (2, batch_size))

    def model(x: Tensor, angle: Tensor, switched: Tensor) -> tuple[Tensor, Tensor]:
        both = torch.cat([other_labels.where(switched, labels), torch.zeros_like(labels)])
        conditional, unconditional = predict(torch.cat([x, x]), angle.repeat(2), both).chunk(2)
        return conditional, unconditional

    return model


def _load_cifar_model(device: torch.device) -> Model:
    """It knows no prompts, so its two predictions are the same."""
    from diffusers import UNet2DModel

    unet = UNet2DModel.from_pretrained("google/ddpm-cifar10-32", low_cpu_mem_usage=False)
    unet.eval().requires_grad_(False).to(device, memory_format=torch.channels_last)
    _use_bfloat16(unet)
    log_sigmas = torch.from_numpy(get_log_sigmas("ddpm")).float()

    def model(x: Tensor, angle: Tensor, switched: Tensor) -> tuple[Tensor, Tensor]:
        # Pure noise is beyond the network's range, so it gets the highest level that it knows.
        angle = angle.clamp(max=float(log_sigmas[-1].exp().atan()))
        log_sigma = angle.tan().log()
        index = torch.bucketize(log_sigma.detach(), log_sigmas).clamp(1, len(log_sigmas) - 1)
        timestep = index + (log_sigma - log_sigmas[index]) / log_sigmas.diff()[index - 1]
        noise = unet(x.to(device), timestep.clamp(min=0).to(device)).sample.cpu().contiguous()
        denoised = (x - broadcast_per_image(angle.sin()) * noise) / broadcast_per_image(angle.cos())
        return denoised, denoised

    return model


def _use_bfloat16(network: torch.nn.Module) -> None:
    """Large layers run in bfloat16, as users' models do. That halves their time on a recent CPU."""
    for layer in network.modules():
        is_product = isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)
        if is_product and layer.get_parameter("weight").numel() >= _MIN_BFLOAT16_WEIGHT_COUNT:
            layer.bfloat16()
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
            layer.register_forward_hook(lambda _, __, output: output.float())
