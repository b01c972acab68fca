"""Haar's low band as block sums, which need no filter and no PyWavelets. `dims` are negative."""

import torch
from torch import Tensor


def compute_low_band(signal: Tensor, dims: tuple[int, ...], allow_repeats: bool) -> Tensor:
    """The low band at half the size: the sum of each block.

    With `allow_repeats`, the last axis may keep its length and hold each sum twice, which
    `add_synthesis` accepts too.
    """
    for dim in dims:
        length = signal.size(dim)
        if length % 2:  # PyWavelets' symmetric border pairs the last sample with itself.
            last = signal.narrow(dim, -1, 1)
            sums = [torch.add(*_split_pairs(signal, dim))] if length > 1 else []
            signal = torch.cat((*sums, last + last), dim)
        elif allow_repeats and dim == -1 and signal.is_cpu and signal.storage_offset() == 0:
            signal = _sum_pairs_repeated(signal.contiguous())
        else:
            signal = torch.add(*_split_pairs(signal, dim))
    return signal


def add_synthesis(output: Tensor, coarse: Tensor, dims: tuple[int, ...], scale: float) -> None:
    """Distribute each `coarse` value, times `scale`, evenly over its block of `output`."""
    dim, inner = dims[0], dims[-1]
    length = output.size(inner)
    if coarse.size(inner) < length:
        coarse = _repeat_samples(coarse, inner)
        coarse = coarse.narrow(inner, 0, length) if length % 2 else coarse
    if dim == inner:
        output.add_(coarse, alpha=scale / 2)
        return
    length = output.size(dim)
    if length % 2:
        output.select(dim, -1).add_(coarse.select(dim, -1), alpha=scale / 4)
        coarse = coarse.narrow(dim, 0, length // 2)
    # Two strided sums are quicker than one that broadcasts.
    for rows in _split_pairs(output, dim) if length > 1 else ():
        rows.add_(coarse, alpha=scale / 4)


def _split_pairs(signal: Tensor, dim: int) -> tuple[Tensor, ...]:
    """Views of each pair's first sample and of its second. An odd last one is in neither."""
    return signal.unfold(dim, 2, 2).unbind(-1)


def _sum_pairs_repeated(signal: Tensor) -> Tensor:
    """(a, b) to (a + b, a + b), as z + i·conj(z): a CPU vectorises that, but no stride of 2."""
    pairs = signal.view(-1).view(signal.dtype.to_complex())
    sums = torch.conj_physical(pairs)
    return torch.add(pairs, sums, alpha=1j, out=sums).view(signal.dtype).view_as(signal)


def _repeat_samples(signal: Tensor, dim: int) -> Tensor:
    if dim == -1 and signal.is_cpu:  # The same values, in under half the time.
        return torch.view_as_real(torch.complex(signal, signal)).flatten(-2)
    return signal.repeat_interleave(2, dim)
