"""How a sampler's state divides into streams, and along which axes each stream has bands."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .wavelets import add_bands


@dataclass(frozen=True)
class Stream:
    """One latent: of an image, a video, audio or unordered tokens.

    Attributes:
        dims: The one or two axes to transform. None is the last two. Unordered tokens have none.
        shape: Its shape as the sampler stores it. Only a state with several streams needs it.
        patch_size: The side of the patches that were moved into the channels, as in FLUX.2.
    """

    dims: tuple[int, ...] | None = None
    shape: tuple[int, ...] = ()
    patch_size: int = 1

    def unpack(self, stored: Tensor) -> Tensor:
        return stored if self.patch_size == 1 else F.pixel_shuffle(stored, self.patch_size)

    def pack(self, unpacked: Tensor) -> Tensor:
        return unpacked if self.patch_size == 1 else F.pixel_unshuffle(unpacked, self.patch_size)


@dataclass(frozen=True)
class LatentLayout:
    """Several streams are stored flattened and concatenated, as one [batch, 1, n] tensor."""

    streams: Sequence[Stream] = (Stream(),)

    @property
    def max_levels(self) -> int:
        """A level needs more than one value to halve. The largest stream decides."""
        lengths = [
            stream.shape[dim] * stream.patch_size
            for stream in self.streams
            for dim in stream.dims or (-1,)
        ]
        return max(1, (max(lengths) - 1).bit_length())

    def split(self, x: Tensor) -> list[Tensor]:
        """Return each stream of the state `x`, unpacked."""
        if len(self.streams) == 1:
            return [self.streams[0].unpack(x)]
        parts = x.split([math.prod(stream.shape[1:]) for stream in self.streams], -1)
        return [
            stream.unpack(part.reshape(len(x), *stream.shape[1:]))
            for stream, part in zip(self.streams, parts, strict=True)
        ]

    def merge(self, parts: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        stored = [stream.pack(part) for stream, part in zip(self.streams, parts, strict=True)]
        if len(stored) == 1:
            return stored[0]
        return torch.cat([part.flatten(1) for part in stored], 1)[:, None]

    def add_bands(
        self,
        x: Tensor,
        terms: Sequence[Tensor],
        weights: Sequence[Sequence[float]],
        *,
        wavelet: str = "haar",
        overwrite: bool = False,
    ) -> Tensor:
        """`wavelets.add_bands` on each stream, along its own axes."""
        parts = []
        options: dict[str, Any]
        for stream, *tensors in zip(self.streams, *map(self.split, (x, *terms)), strict=True):
            rows, options = weights, {"wavelet": wavelet, "dims": stream.dims}
            if stream.dims == ():  # Eq. 17, weighted by each band's fraction of an image's values.
                means = (reduce(lambda low, high: (low + 3 * high) / 4, w[::-1]) for w in weights)
                rows, options = [(mean, mean) for mean in means], {"dims": (-1,)}
            parts.append(add_bands(tensors[0], tensors[1:], rows, overwrite=overwrite, **options))
        return self.merge(parts)

    def split_bands(self, x: Tensor, levels: int) -> Iterator[Tensor]:
        """Yield the Haar bands of `x` in fp32, the finest first. Tokens get scaled copies."""
        # Each band is `x` less all the other bands.
        x, rows = x.float(), torch.eye(levels + 1) - 1
        return (self.add_bands(x, [x], [row]) for row in rows.tolist())
