"""Checks and conversions of tensors' types and devices."""

import torch
from torch import Tensor


def validate_tensors(**tensors: Tensor) -> None:
    """Raise unless all `tensors`, by parameter name, are floating-point and of one shape."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
            found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"{name} must be a floating-point tensor, not {found}.")
        if tensor.shape != first.shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but {first_name} has {list(first.shape)}."
            )


def to_compute_dtype(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` without gradients, in the precision for computing on `like`: fp32 or fp64."""
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    return tensor.detach().to(dtype) if tensor.dtype != dtype or tensor.requires_grad else tensor


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Only CUDA guarantees that a non-blocking copy has read its source when it returns."""
    return tensor.to(device, non_blocking=device.type == "cuda")
