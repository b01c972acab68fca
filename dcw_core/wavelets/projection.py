"""`P_band`: transform, keep one band, transform back. Here as a weighted sum over all the bands."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Protocol

import torch
from torch import Tensor

from ..tensors import to_compute_dtype
from . import haar
from .filterbank import get_filter_bank
from .filters import HAAR_NAMES, validate_wavelet

_CHUNK_SIZE = 1 << 20


class _Kernels(Protocol):
    def compute_low_band(
        self, signal: Tensor, dims: tuple[int, ...], allow_repeats: bool
    ) -> Tensor: ...
    def add_synthesis(
        self, output: Tensor, coarse: Tensor, dims: tuple[int, ...], scale: float
    ) -> None: ...


def add_bands(
    x: Tensor,
    terms: Sequence[Tensor],
    weights: Sequence[Sequence[float]],
    *,
    wavelet: str = "haar",
    dims: Sequence[int] | None = None,
    overwrite: bool = False,
) -> Tensor:
    """`x + Σ_term Σ_band weights[term][band] · P_band(terms[term])`, without gradients.

    A row of `weights` runs from the finest band to the low one. Surplus rows or terms are
    ignored. With `overwrite`, the result may reuse the first term's memory.
    """
    validate_wavelet(wavelet)
    axes = resolve_dims(None if dims is None else tuple(dims), x.shape)
    state = to_compute_dtype(x, x)
    signals = [to_compute_dtype(term, x) for term in terms[: len(weights)]]
    if not signals or x.numel() == 0:
        return x.detach().clone()
    kernels = haar if wavelet in HAAR_NAMES else get_filter_bank(wavelet, state.dtype, x.device)
    output = signals[0] if overwrite else torch.empty_like(state)
    for out, base, *parts in _split_for_cache([output, state, *signals], axes):
        _sum_bands(list(zip(parts, weights, strict=False)), 0, kernels, axes, base, out)
    return output if output.dtype == x.dtype else output.to(x.dtype)


def _sum_bands(
    terms: Sequence[tuple[Tensor, Sequence[float]]],
    level: int,
    kernels: _Kernels,
    dims: tuple[int, ...],
    base: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The bands sum to the signal, so no detail band is ever formed.

    The whole signal gets the finest band's weight. Each low band, at half the size, gets the
    increment to the next weight. The result is added to `base`, or overwrites the first signal.
    """
    (first, row), others, next_level = terms[0], terms[1:], level + 1
    low, scale = None, 1.0
    if not others and len(row) == next_level + 1:
        low, scale = kernels.compute_low_band(first, dims, True), row[next_level] - row[level]
    elif deeper_terms := [(x, w) for x, w in terms if len(w) > next_level]:
        low_terms = [(kernels.compute_low_band(x, dims, False), w) for x, w in deeper_terms]
        low = _sum_bands(low_terms, next_level, kernels, dims)
    if base is None:
        output = first.mul_(row[level] - row[level - 1])
    else:
        output = torch.add(base, first, alpha=row[0], out=out)
    for signal, row in others:
        output.add_(signal, alpha=row[level] - row[level - 1] if level else row[0])
    if low is not None:
        kernels.add_synthesis(output, low, dims, scale)
    return output


def _split_for_cache(tensors: list[Tensor], dims: tuple[int, ...]) -> Iterable[Sequence[Tensor]]:
    """Matching parts of large tensors, small enough to stay in a CPU's cache through every pass."""
    first = tensors[0]
    if first.numel() < 4 * _CHUNK_SIZE or not first.is_cpu or first.ndim == len(dims):
        return [tensors]
    axis = max(set(range(-first.ndim, 0)) - set(dims), key=first.size)
    return zip(*(x.chunk(first.numel() // _CHUNK_SIZE, axis) for x in tensors), strict=True)


@lru_cache(maxsize=64)
def resolve_dims(dims: tuple[int, ...] | None, shape: torch.Size) -> tuple[int, ...]:
    """`dims` counted from the end, in order."""
    rank = len(shape)
    if dims is None:
        if _is_likely_packed(shape):
            raise ValueError(
                f"A tensor of shape {list(shape)} looks like FLUX's packed [batch, tokens, "
                "features], whose last two axes are not an image. Unpack it to [batch, channels, "
                "height, width] first. If it is an image, pass dims=(-2, -1)."
            )
        dims = (-2, -1)
    axes = sorted({dim % rank - rank for dim in dims if -rank <= dim < rank})
    if len(dims) not in (1, 2) or len(axes) != len(dims):
        raise ValueError(f"dims must be one or two different axes of a rank-{rank} x, not {dims}.")
    return tuple(axes)


def _is_likely_packed(shape: torch.Size) -> bool:
    """FLUX has 64 features a token and FLUX.2 has 128, and a 256-pixel square is 256 tokens."""
    if len(shape) != 3 or shape[2] not in (64, 128):
        return False
    # Three or more planes could be a tall image's channels, unless it is taller than any in use.
    return shape[1] >= (256 if shape[0] < 3 else 4 * shape[2])
