"""Wraps a denoising function in a real ComfyUI model."""

from collections.abc import Callable
from typing import Any

import comfy.latent_formats
import comfy.model_base
import comfy.model_management
import comfy.model_patcher
import comfy.model_sampling
import comfy.supported_models_base
import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP, get_all_wrappers
from torch import Tensor


class NetworkContainer(torch.nn.Module):
    """The `diffusion_model`, which ComfyUI moves to the device and queries for a dtype."""

    dtype = torch.float32

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network


class DenoiserModel(comfy.model_base.BaseModel):
    """A ComfyUI model whose subclass estimates x0 directly."""

    def __init__(
        self,
        network: torch.nn.Module,
        model_type: str,
        latent_format: type,
        **sampling_settings: Any,
    ) -> None:
        config = comfy.supported_models_base.BASE({"disable_unet_model_creation": True})
        config.sampling_settings = sampling_settings
        config.latent_format = latent_format()
        super().__init__(config, comfy.model_base.ModelType[model_type])
        self.diffusion_model = NetworkContainer(network)

    def denoise(
        self, x: Tensor, sigma: Tensor, context: Tensor, options: dict[str, Any], **inputs: Any
    ) -> Tensor:
        """Estimate x0 from `x` [B, ...] at `sigma` [B]. `options` is `transformer_options`."""
        raise NotImplementedError

    def _apply_model(
        self,
        x: Tensor,
        t: Tensor,
        c_concat: Any = None,
        c_crossattn: Any = None,
        control: Any = None,
        transformer_options: dict[str, Any] | None = None,
        **inputs: Any,
    ) -> Tensor:
        options = transformer_options or {}
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options)
        if not wrappers:
            return self.denoise(x, t, c_crossattn, options, **inputs)

        # EasyCache wraps the network, and expects the network's input and output.
        sigma = t.view(-1, *[1] * (x.ndim - 1))
        offset = self.model_sampling.calculate_denoised(t, torch.zeros_like(x), x)
        gain = self.model_sampling.calculate_denoised(t, torch.ones_like(sigma), 0 * sigma)

        def run_network(*_: Any) -> Any:
            return (self.denoise(x, t, c_crossattn, options, **inputs) - offset) / gain

        executor = WrapperExecutor.new_executor(run_network, wrappers)
        output = executor.execute(self.model_sampling.calculate_input(t, x), t, options)
        denoised: Tensor = offset + gain * output
        return denoised


def create_conditioning(value: float = 0.0, width: int = 8) -> list[Any]:
    """A stub CONDITIONING filled with `value`, which the mixture reads as a class label."""
    return [[torch.full((1, 4, width), value), {"pooled_output": torch.full((1, width), value)}]]


def create_patcher(model: Any) -> Any:
    return comfy.model_patcher.ModelPatcher(
        model, comfy.model_management.get_torch_device(), torch.device("cpu")
    )


def create_model_from_denoiser(
    network: torch.nn.Module,
    denoise: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    model_type: str,
    latent_format: str | type,
    **sampling_settings: Any,
) -> Any:
    """`denoise(x, scale, sigma, context)` estimates x0 from `x = scale·x0 + sigma·noise`."""

    class Model(DenoiserModel):
        def denoise(
            self, x: Tensor, sigma: Tensor, context: Tensor, options: dict[str, Any], **_: Any
        ) -> Tensor:
            sigma = sigma.view(-1, *[1] * (x.ndim - 1))
            is_flow = isinstance(self.model_sampling, comfy.model_sampling.CONST)
            return denoise(x, 1 - sigma if is_flow else torch.ones_like(sigma), sigma, context)

    if isinstance(latent_format, str):
        format_class = getattr(comfy.latent_formats, latent_format)
    else:
        format_class = latent_format
    return create_patcher(Model(network, model_type, format_class, **sampling_settings))


def create_gaussian_model(
    model_type: str = "EPS", latent_format: str = "SD15", **settings: Any
) -> Any:
    """The exact denoiser for unit Gaussian data of any shape."""

    def denoise(x: Tensor, scale: Tensor, sigma: Tensor, _: Tensor) -> Tensor:
        return x * scale / (scale**2 + sigma**2)

    return create_model_from_denoiser(
        torch.nn.Identity(), denoise, model_type, latent_format, **settings
    )
