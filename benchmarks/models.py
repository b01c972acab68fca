"""The models that the benchmarks sample, by name. Loading one requires a started ComfyUI."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from devtools import comfyui
from devtools.latent_models.networks import SPECS, load_denoiser

from .cache import hash_bytes
from .run_config import EMBEDDED_SUFFIX

MIXTURES = ("mixture-eps", "mixture-v", "mixture-flow")
_MIXTURE_SHAPE = (4, 16, 16)
# Must differ from every noise seed, or the noise correlates with the components' means.
_MIXTURE_SEED = 23
# Increment when a change to the benchmarks changes their latents, to invalidate the cache.
_CACHE_VERSION = "1"


@dataclass(frozen=True)
class BenchmarkModel:
    """`lora_layer` names the layer that a scheduled LoRA patches, relative to the network."""

    patcher: Any
    latent_shape: tuple[int, ...]
    class_count: int
    lora_layer: str = ""
    version: str = _CACHE_VERSION

    def create_prompt(self, image_count: int, seed: int) -> Any:
        """A CONDITIONING with consecutive classes from `seed`, 7 apart, one per image."""
        from devtools.latent_models.comfy_models import create_label_conditioning

        labels = [1 + (seed + 7 * index) % self.class_count for index in range(image_count)]
        return create_label_conditioning(labels)


@cache
def load_model(name: str, directory: Path | None) -> BenchmarkModel:
    """`name` is in `MIXTURES`, "cifar-eps", "cifar-flow", or a latent model in `directory`.

    The suffix "-embedded" gives a latent model embedded guidance.
    """
    if name in MIXTURES:
        return _load_mixture(name)
    if name.startswith("cifar"):
        from devtools.cifar import load_cifar_model

        flow_shift = 3.0 if name == "cifar-flow" else None
        return BenchmarkModel(load_cifar_model(flow_shift=flow_shift), (3, 32, 32), class_count=1)
    if directory is None:
        raise ValueError(f"{name} requires the directory of the latent models.")
    from devtools.latent_models.comfy_models import create_latent_model

    base_name = name.removesuffix(EMBEDDED_SUFFIX)
    spec, weights = SPECS[base_name], (directory / f"{base_name}.safetensors").read_bytes()
    return BenchmarkModel(
        create_latent_model(load_denoiser(base_name, directory), name != base_name),
        spec.latent_shape,
        spec.class_count,
        "network.conditioning.label",
        _CACHE_VERSION + hash_bytes([weights]),
    )


def _load_mixture(name: str) -> BenchmarkModel:
    from devtools.mixture import create_mixture_model

    patcher = create_mixture_model(
        flow=name == "mixture-flow", shape=_MIXTURE_SHAPE, seed=_MIXTURE_SEED
    )
    if name == "mixture-v":
        options = {"sampling": "v_prediction", "zsnr": True}
        patcher = comfyui.execute_node("ModelSamplingDiscrete", model=patcher, **options)
    return BenchmarkModel(patcher, _MIXTURE_SHAPE, class_count=4, lora_layer="means")
