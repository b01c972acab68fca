"""The latent models as ComfyUI models, whose prompts are class labels."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import comfy.conds
import comfy.latent_formats
import torch
from torch import Tensor

from ..denoisers import DenoiserModel, create_patcher
from .layers import SelfAttention
from .networks import Denoiser
from .unet import UNet


class PrincipalComponents(comfy.latent_formats.LatentFormat):
    """The UNet's latent space: eight whitened principal components, stored unscaled."""

    latent_channels = 8


class LatentModel(DenoiserModel):
    """The DiT has FLUX.2's latent format and shift 3. The UNet has SD 1.5's noise schedule."""

    def __init__(self, denoiser: Denoiser) -> None:
        if denoiser.spec.prediction == "flow":
            super().__init__(denoiser, "FLOW", comfy.latent_formats.Flux2, shift=3.0)
        else:
            super().__init__(denoiser, "EPS", PrincipalComponents)

    def denoise(
        self, x: Tensor, sigma: Tensor, context: Tensor, options: dict[str, Any], **_: Any
    ) -> Tensor:
        denoiser: Any = self.diffusion_model.network
        with _replace_middle_attention(denoiser.network, options):
            denoised: Tensor = denoiser(x, sigma, context[:, 0, 0].long())
        return denoised


class EmbeddedGuidanceModel(LatentModel):
    """Guided at CFG 1 by the conditioning's `guidance`, as FLUX dev is.

    It is an ideal guidance-distilled model: it computes classifier-free guidance internally.
    """

    def __init__(self, denoiser: Denoiser) -> None:
        super().__init__(denoiser)
        self.model_config.unet_config["guidance_embed"] = True

    def extra_conds(self, **kwargs: Any) -> dict[str, Any]:
        guidance = comfy.conds.CONDRegular(torch.tensor([kwargs.get("guidance", 3.5)]))
        return {**super().extra_conds(**kwargs), "guidance": guidance}

    def denoise(
        self, x: Tensor, sigma: Tensor, context: Tensor, options: dict[str, Any], **inputs: Any
    ) -> Tensor:
        contexts = torch.cat([torch.zeros_like(context), context])
        both = super().denoise(torch.cat([x, x]), sigma.repeat(2), contexts, options)
        unconditional, conditional = both.chunk(2)
        return unconditional.lerp(conditional, inputs["guidance"].to(x).view(-1, 1, 1, 1))


def create_latent_model(denoiser: Denoiser, embedded_guidance: bool = False) -> Any:
    """A ModelPatcher for `denoiser`."""
    return create_patcher((EmbeddedGuidanceModel if embedded_guidance else LatentModel)(denoiser))


def create_label_conditioning(labels: Sequence[int]) -> list[Any]:
    """A CONDITIONING with one class label per image. Label 0 is unconditional."""
    return [[torch.tensor(labels, dtype=torch.float32).view(-1, 1, 1), {}]]


def _replace_middle_attention(network: torch.nn.Module, options: dict[str, Any]) -> Any:
    """A context in which the UNet applies ComfyUI's `attn1` replacement, which PAG installs."""
    replacement = options.get("patches_replace", {}).get("attn1", {}).get(("middle", 0))
    if replacement is None or not isinstance(network, UNet):
        return nullcontext()
    layers = [layer for layer in network.encoder.modules() if isinstance(layer, SelfAttention)]
    return layers[-1].register_forward_hook(partial(_run_replacement, replacement))


def _run_replacement(
    replacement: Callable[..., Tensor], layer: SelfAttention, inputs: tuple[Tensor], _: Tensor
) -> Any:
    return layer.output(replacement(*layer.qkv(inputs[0]).chunk(3, dim=-1), {}))
