"""The guidance, the latent's layout and the mask of one call of a pipeline."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from ..distillation import RunEvidence

# FLUX's tokens are patches of this side, row by row.
_PATCH_SIZE = 2


class Inpainting(NamedTuple):
    """Unpacked tensors. `mask` is 1 where the pipeline generates, and 0 where it keeps `image`."""

    mask: Tensor
    image: Tensor


@dataclass
class PipelineContext:
    """One call of `pipeline`.

    Attributes:
        arguments: Those of the call, defaults included.
        latent_arguments: Those of `prepare_latents`, which has the image's final size in pixels.
        latent_results: What it returned. When inpainting: the state, the noise and the image.
        mask: The first result of `prepare_mask_latents`, in an inpainting pipeline.
    """

    pipeline: Any
    arguments: Mapping[str, Any]
    latent_arguments: Mapping[str, Any] = field(default_factory=dict)
    latent_results: Any = ()
    mask: Tensor | None = None

    def get_evidence(self, step_count: int) -> RunEvidence:
        """Return the evidence of distillation for a run of `step_count` steps."""
        config = self._get_denoiser_config()
        guidance = self.arguments.get("guidance_scale") or 1.0
        has_embedded_guidance = bool(config.get("guidance_embeds")) and guidance > 1
        if "true_cfg_scale" in self.arguments:
            negatives = ("negative_prompt", "negative_prompt_embeds")
            has_negative = any(self.arguments.get(name) is not None for name in negatives)
            guidance = self.arguments["true_cfg_scale"] if has_negative else 1.0
        elif has_embedded_guidance or not getattr(self.pipeline, "do_classifier_free_guidance", 1):
            guidance = 1.0
        paths = (self.pipeline.name_or_path, config.get("_name_or_path"))
        return RunEvidence(
            step_count=step_count,
            guidance=guidance,
            has_embedded_guidance=has_embedded_guidance,
            model_names=[str(path) for path in paths if path],
            class_names=[type(self.pipeline).__name__],
        )

    def has_known_layout(self, latent: Tensor) -> bool:
        """Return whether `latent` ends in height and width, or is a packed FLUX latent."""
        rows, columns = self._get_token_grid()
        return latent.ndim > 3 or (latent.ndim == 3 and latent.shape[1] == rows * columns)

    def unpack(self, latent: Tensor) -> Tensor:
        """Turn [batch, tokens, channels · 4] into [batch, channels, height, width]."""
        if latent.ndim > 3:
            return latent
        return F.pixel_shuffle(latent.mT.unflatten(2, self._get_token_grid()), _PATCH_SIZE)

    def pack(self, latent: Tensor, packed_ndim: int) -> Tensor:
        """Invert `unpack`, for a latent that had `packed_ndim` axes."""
        if packed_ndim > 3:
            return latent
        return F.pixel_unshuffle(latent, _PATCH_SIZE).flatten(2).mT.contiguous()

    def get_inpainting(self, latent: Tensor) -> Inpainting | None:
        """Return None unless the pipeline restores the unmasked area after each step."""
        if self.mask is None or self.mask.shape[2:] != latent.shape[2:]:
            return None
        # An inpainting UNet generates the whole latent, and its pipeline returns no image latent.
        images = self.latent_results[2:3] if isinstance(self.latent_results, tuple) else ()
        if [getattr(image, "shape", None) for image in images] != [latent.shape]:
            return None
        # CFG has doubled the mask's batch.
        return Inpainting(self.unpack(self.mask[: len(latent)]), self.unpack(images[0]))

    def _get_token_grid(self) -> tuple[int, int]:
        token_size = getattr(self.pipeline, "vae_scale_factor", 1) * _PATCH_SIZE
        height, width = (int(self.latent_arguments.get(name) or 0) for name in ("height", "width"))
        return height // token_size, width // token_size

    def _get_denoiser_config(self) -> Mapping[str, Any]:
        pipeline = self.pipeline
        denoiser = getattr(pipeline, "transformer", None) or getattr(pipeline, "unet", None)
        return getattr(denoiser, "config", {})
