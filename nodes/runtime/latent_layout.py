"""The shapes and the layout of each of ComfyUI's latent formats."""

import inspect
from collections.abc import Sequence
from typing import Any

import comfy.sample
from torch import Tensor

from ...dcw_core.layout import LatentLayout, Stream

# Unordered tokens have the rank of audio or of an image, so only the format's name identifies them.
_TOKEN_FORMATS = ("Hunyuan3D", "TripoSplat", "Trellis", "Pixal3D", "Direct3D")
# Stored schedules define their weights on the other formats' last axes.
_TOKEN_FORMATS_OF_STORED_SCHEDULES = _TOKEN_FORMATS[:2]


def get_latent_layout(
    model: Any, shapes: Sequence[Sequence[int]], *, use_stored_axes: bool = False
) -> LatentLayout:
    """Return the layout of a state.

    Args:
        model: The ModelPatcher.
        shapes: The shape of each latent in the state, batch axis included.
        use_stored_axes: Transform each latent's last axes as they are stored, which is how the
            weights of the paper's forms, and of tables without `is_residual`, are defined.
    """
    names = [parent.__name__ for parent in type(model.get_model_object("latent_format")).__mro__]

    def has_format(*prefixes: str) -> bool:
        return any(name.startswith(prefixes) for name in names)

    def get_stream(shape: tuple[int, ...]) -> Stream:
        token_formats = _TOKEN_FORMATS_OF_STORED_SCHEDULES if use_stored_axes else _TOKEN_FORMATS
        if has_format(*token_formats):
            return Stream((), shape)
        is_2d = len(shape) == 4 and not use_stored_axes
        # MiniMax H3's audio is [batch, channels, stereo, time].
        if len(shape) <= 3 or (is_2d and has_format("MiniMaxH3")):
            return Stream((-1,), shape)
        return Stream((-2, -1), shape, patch_size=2 if is_2d and has_format("Flux2") else 1)

    return LatentLayout([get_stream(tuple(shape)) for shape in shapes])


def get_streams(samples: Any) -> list[Tensor]:
    """Return the tensors of a LATENT's `samples`, which may be nested."""
    return list(samples.unbind()) if samples.is_nested else [samples]


def adapt_latent_to_model(model: Any, latent: dict[str, Any]) -> dict[str, Any]:
    """An empty latent takes the model's channels and scale, as in the built-in sampler nodes."""
    fix_channels = comfy.sample.fix_empty_latent_channels
    names = list(inspect.signature(fix_channels).parameters)[2:]
    samples = fix_channels(model, latent["samples"], **{name: latent.get(name) for name in names})
    return {**latent, "samples": samples}


def get_latent_shapes(model: Any, latent: dict[str, Any]) -> list[tuple[int, ...]]:
    """Return the shape of each stream that `model` samples for the LATENT `latent`."""
    return [x.shape for x in get_streams(adapt_latent_to_model(model, latent)["samples"])]
