"""diffusers' real pipeline classes around tiny networks with seeded random weights."""

from functools import cache
from typing import Any

import diffusers
import torch

WIDTH = 16
_SD_CONFIG = {
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "timestep_spacing": "leading",
    "steps_offset": 1,
}
_FLOW_CONFIG = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}
# The class and configuration of each scheduler.
SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "euler": ("EulerDiscreteScheduler", _SD_CONFIG),
    "euler_ancestral": ("EulerAncestralDiscreteScheduler", _SD_CONFIG),
    "ddim": ("DDIMScheduler", _SD_CONFIG | {"clip_sample": False, "set_alpha_to_one": False}),
    "dpmpp_2m": ("DPMSolverMultistepScheduler", _SD_CONFIG),
    "dpmpp_2m_sde": (
        "DPMSolverMultistepScheduler",
        _SD_CONFIG | {"algorithm_type": "sde-dpmsolver++"},
    ),
    "uni_pc": ("UniPCMultistepScheduler", _SD_CONFIG),
    "flow_euler": ("FlowMatchEulerDiscreteScheduler", {"shift": 3.0}),
    "flow_dpmpp_2m": ("DPMSolverMultistepScheduler", _FLOW_CONFIG),
    "flow_uni_pc": ("UniPCMultistepScheduler", _FLOW_CONFIG),
}
_CLASS_PREFIXES = {
    "sd": "StableDiffusion",
    "sdxl": "StableDiffusionXL",
    "flux": "Flux",
    "wan": "Wan",
}


def create_scheduler(name: str, **config: Any) -> Any:
    """Create an entry of SCHEDULERS, with `config` overriding its configuration."""
    class_name, defaults = SCHEDULERS[name]
    return getattr(diffusers, class_name)(**defaults | config)


def create_pipeline(family: str, scheduler: str, task: str = "", **config: Any) -> Any:
    """Create a pipeline without text encoders. Pipelines of one family share their networks.

    Args:
        family: "sd", "sdxl", "flux" or "wan".
        scheduler: A key of SCHEDULERS, whose configuration `config` overrides.
        task: "Img2Img", "Inpaint", or empty for text to image.
    """
    pipeline_class = getattr(diffusers, f"{_CLASS_PREFIXES[family]}{task}Pipeline")
    components = {"text_encoder": None, "tokenizer": None} | _create_components(family)
    pipeline = pipeline_class(scheduler=create_scheduler(scheduler, **config), **components)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def run_pipeline(pipeline: Any, steps: int = 10, cfg: float = 4.0, **arguments: Any) -> Any:
    """Return the latent, 16 by 24 by default. The prompt is all ones, and the negative zeros."""
    name = type(pipeline).__name__
    prompt, pooled = torch.ones(1, 4, WIDTH), torch.ones(1, WIDTH)
    defaults = {"prompt_embeds": prompt, "negative_prompt_embeds": 0 * prompt}
    if name.startswith(("StableDiffusionXL", "Flux")):
        defaults |= {"pooled_prompt_embeds": pooled, "negative_pooled_prompt_embeds": 0 * pooled}
    scale = 8 if name.startswith("Wan") else pipeline.vae_scale_factor
    settings = {
        "height": 16 * scale,
        "width": 24 * scale,
        "true_cfg_scale" if name.startswith("Flux") else "guidance_scale": cfg,
        "num_inference_steps": steps,
        "generator": torch.Generator().manual_seed(0),
        "output_type": "latent",
    }
    if name.startswith("Wan"):
        settings["num_frames"] = 5
    return pipeline(**defaults | settings | arguments)[0]


@cache
def _create_components(family: str) -> dict[str, Any]:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if family == "wan":
            return {
                "transformer": _create_wan(),
                "vae": diffusers.AutoencoderKLWan(4, 4, num_res_blocks=1),
            }
        vae = diffusers.AutoencoderKL(
            block_out_channels=[4], norm_num_groups=1, shift_factor=0.0, force_upcast=False
        )
        second_encoder = {"text_encoder_2": None, "tokenizer_2": None}
        if family == "flux":
            return {"transformer": _create_flux(), "vae": vae, **second_encoder}
        if family == "sdxl":
            return {"unet": _create_unet(is_xl=True), "vae": vae, **second_encoder}
        checker = {
            "safety_checker": None,
            "feature_extractor": None,
            "requires_safety_checker": False,
        }
        return {"unet": _create_unet(is_xl=False), "vae": vae, **checker}


def _create_unet(is_xl: bool) -> Any:
    size_embedding = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 2,
        "projection_class_embeddings_input_dim": WIDTH + 6 * 2,
    }
    return diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(4, 8),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=WIDTH,
        attention_head_dim=1,
        norm_num_groups=1,
        **(size_embedding if is_xl else {}),
    )


def _create_flux() -> Any:
    return diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=0,
        attention_head_dim=16,
        num_attention_heads=1,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        guidance_embeds=True,
        axes_dims_rope=(4, 6, 6),
    )


def _create_wan() -> Any:
    return diffusers.WanTransformer3DModel(
        num_attention_heads=1,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=WIDTH,
        ffn_dim=16,
        num_layers=1,
    )
