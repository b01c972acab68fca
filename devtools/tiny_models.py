"""Tiny instances of ComfyUI's real architectures, with seeded random weights."""

from typing import Any, NamedTuple

import comfy.ldm.flux.model
import comfy.supported_models
import torch

from .denoisers import create_conditioning, create_patcher

EMBEDDING_WIDTH = 16

_UNET = {
    "image_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": 32,
    "channel_mult": [1, 1, 1],
    "num_res_blocks": [1, 1, 1],
    "transformer_depth": [0, 0, 1],
    "transformer_depth_middle": 1,
    "transformer_depth_output": [0, 0, 0, 0, 1, 1],
    "context_dim": EMBEDDING_WIDTH,
    "use_spatial_transformer": True,
    "legacy": False,
}
_FLUX = {
    "in_channels": 16,
    "out_channels": 16,
    "vec_in_dim": EMBEDDING_WIDTH,
    "context_in_dim": EMBEDDING_WIDTH,
    "hidden_size": 16,
    "mlp_ratio": 1.0,
    "num_heads": 1,
    "depth": 1,
    "depth_single_blocks": 1,
    "axes_dim": [4, 6, 6],
    "theta": 10000,
    "patch_size": 2,
    "qkv_bias": True,
    "guidance_embed": True,
}
_WAN = {"dim": 24, "ffn_dim": 24, "text_dim": EMBEDDING_WIDTH, "num_heads": 1, "num_layers": 1}


class Architecture(NamedTuple):
    config: dict[str, Any]
    latent_shapes: list[tuple[int, ...]]


# Keyed by the class's name in comfy.supported_models.
ARCHITECTURES = {
    "SD15": Architecture(_UNET, [(2, 4, 9, 12)]),
    "SDXL": Architecture(
        {
            **_UNET,
            "num_head_channels": 8,
            "use_linear_in_transformer": True,
            "num_classes": "sequential",
            "adm_in_channels": EMBEDDING_WIDTH + 6 * 256,
        },
        [(1, 4, 12, 12)],
    ),
    "SD3": Architecture(
        {
            "in_channels": 16,
            "depth": 1,
            "input_size": None,
            "adm_in_channels": EMBEDDING_WIDTH,
            "pos_embed_max_size": 16,
            "num_patches": 256,
            "context_embedder_config": {
                "target": "torch.nn.Linear",
                "params": {"in_features": EMBEDDING_WIDTH, "out_features": 64},
            },
        },
        [(1, 16, 8, 10)],
    ),
    "Flux": Architecture(_FLUX, [(1, 16, 9, 7)]),
    "Flux2": Architecture(
        {
            **_FLUX,
            "in_channels": 128,
            "out_channels": 128,
            "vec_in_dim": None,
            "axes_dim": [4, 4, 4, 4],
            "patch_size": 1,
            "global_modulation": True,
        },
        [(1, 128, 5, 6)],
    ),
    "ZImage": Architecture(
        {
            "in_channels": 16,
            "dim": 256,
            "cap_feat_dim": EMBEDDING_WIDTH,
            "n_layers": 1,
            "n_refiner_layers": 1,
            "n_heads": 16,
            "n_kv_heads": 1,
            "ffn_dim_multiplier": 1.0,
            "axes_dims": [4, 6, 6],
            "z_image_modulation": True,
        },
        [(1, 16, 8, 10)],
    ),
    "QwenImage": Architecture(
        {
            "num_layers": 1,
            "attention_head_dim": 16,
            "num_attention_heads": 1,
            "joint_attention_dim": EMBEDDING_WIDTH,
            "axes_dims_rope": (4, 6, 6),
        },
        [(1, 16, 1, 8, 10)],
    ),
    "WAN21_T2V": Architecture(_WAN, [(1, 16, 3, 6, 8)]),
    "WAN21_CausalAR_T2V": Architecture(_WAN, [(1, 16, 3, 6, 8)]),
    "LTXAV": Architecture(
        {
            "cross_attention_dim": 32,
            "audio_cross_attention_dim": 32,
            "attention_head_dim": 32,
            "audio_attention_head_dim": 32,
            "num_attention_heads": 1,
            "audio_num_attention_heads": 1,
            "caption_channels": EMBEDDING_WIDTH // 2,
            "num_layers": 1,
            "connector_attention_head_dim": 8,
            "connector_num_attention_heads": 1,
            "connector_num_layers": 1,
        },
        [(1, 128, 2, 4, 6), (1, 8, 5, 16)],
    ),
}


def create_tiny_model(name: str) -> Any:
    settings = dict(ARCHITECTURES[name].config)
    # Newer ComfyUI versions require a setting that older ones reject.
    if "Flux" in name and "txt_ids_dims" in comfy.ldm.flux.model.FluxParams.__annotations__:
        settings["txt_ids_dims"] = []
    config = getattr(comfy.supported_models, name)(settings)
    config.unet_config.update(settings)
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({})
    randomize_weights(model.diffusion_model)
    return create_patcher(model)


def randomize_weights(network: torch.nn.Module) -> None:
    generator = torch.Generator().manual_seed(0)
    for weight in network.state_dict().values():
        if weight.is_floating_point():
            weight.copy_(0.1 * torch.randn(weight.shape, generator=generator))


def create_prompts() -> tuple[Any, Any]:
    return create_conditioning(1.0, EMBEDDING_WIDTH), create_conditioning(-1.0, EMBEDDING_WIDTH)


class StubClip:
    """A stub text encoder, which reads only a prompt's length."""

    def tokenize(self, text: str) -> str:
        return text

    def encode_from_tokens_scheduled(self, tokens: str) -> Any:
        return create_conditioning(len(tokens) / 100, EMBEDDING_WIDTH)


class StubVae:
    """A stub decoder, which returns three channels of the latent."""

    def decode(self, samples: torch.Tensor) -> torch.Tensor:
        return (samples[:, :3] / samples.std()).sigmoid().movedim(1, -1)
