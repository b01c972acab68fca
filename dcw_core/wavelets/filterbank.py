"""Any wavelet's low band, as PyWavelets has it in `symmetric` mode. `dims` are negative.

Filtering an axis is a product with a banded matrix that repeats along its diagonal. So one small
dense tile of it, applied to overlapping windows, does the work in time linear in the axis length.
"""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..tensors import copy_to_device
from .filters import get_low_pass_taps

# Coarse samples per tile. Larger tiles multiply more zeros; smaller ones copy more overlap.
_TILE = 16


class FilterBank:
    """One wavelet's low-pass filters on one device, with the two operations that `haar` has."""

    def __init__(self, wavelet: str, dtype: torch.dtype, device: torch.device) -> None:
        analysis_taps, synthesis_taps = get_low_pass_taps(wavelet)
        self._taps = taps = len(analysis_taps)
        analysis = _build_banded_matrix(analysis_taps[::-1], _TILE)
        # Only the outputs for which the window holds every input that they need.
        synthesis = _build_banded_matrix(synthesis_taps, _TILE + taps // 2 - 1)
        self._analysis, self._synthesis = (
            copy_to_device(torch.tensor(tile, dtype=dtype), device)
            for tile in (analysis, synthesis[taps - 2 : taps - 2 + 2 * _TILE].T)
        )

    def compute_low_band(
        self, signal: Tensor, dims: tuple[int, ...], allow_repeats: bool
    ) -> Tensor:
        for dim in dims:
            length = (signal.shape[dim] + self._taps - 1) // 2
            signal = _apply_tile(signal, dim, self._analysis, 2 * _TILE, self._taps - 2, length)
        return signal

    def add_synthesis(
        self, output: Tensor, coarse: Tensor, dims: tuple[int, ...], scale: float
    ) -> None:
        for dim in reversed(dims):
            coarse = _apply_tile(coarse, dim, self._synthesis, _TILE, 0, output.shape[dim])
        output.add_(coarse, alpha=scale)


get_filter_bank = lru_cache(maxsize=64)(FilterBank)


def _build_banded_matrix(taps: NDArray[np.float64], columns: int) -> NDArray[np.float64]:
    """Each column holds `taps`, two rows below the column before."""
    return np.stack([np.pad(taps, (2 * n, 2 * (columns - 1 - n))) for n in range(columns)], axis=1)


def _apply_tile(
    signal: Tensor, dim: int, tile: Tensor, stride: int, padding: int, length: int
) -> Tensor:
    """The first `length` outputs of `tile`, on windows that start `padding` before the signal."""
    inputs, outputs = tile.shape
    stop = (length - 1) // outputs * stride + inputs - padding
    windows = _pad_symmetric(signal, dim, padding, stop).unfold(dim, inputs, stride)
    if dim == -1:  # Contiguous windows make one large product, not a small one for each row.
        return (windows.contiguous() @ tile).flatten(-2)[..., :length]
    # Multiplying from the left keeps the last axis last, which avoids a transposed copy.
    product = tile.T @ windows.movedim(dim - 1, -3).mT
    return product.flatten(-3, -2)[..., :length, :].movedim(-2, dim)


def _pad_symmetric(signal: Tensor, dim: int, padding: int, stop: int) -> Tensor:
    """Samples `-padding` to at least `stop`, reflected at both ends as often as it takes."""
    before, after = _get_border_indices(signal.shape[dim], padding, stop, signal.device)
    parts = signal.index_select(dim, before), signal, signal.index_select(dim, after)
    return torch.cat(parts, dim)


@lru_cache(maxsize=256)
def _get_border_indices(
    size: int, padding: int, stop: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    phase = torch.arange(-padding, max(size, stop), device=device) % (2 * size)
    sources = torch.minimum(phase, 2 * size - 1 - phase)
    return sources[:padding], sources[padding + size :]
