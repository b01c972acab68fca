"""Measures the memory of tensors, on any device."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class MemoryTracker(TorchFunctionMode):
    """Counts the storages that were created inside it, and are still alive."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()
        self.peak_bytes = 0

    @property
    def live_bytes(self) -> int:
        return sum(self._sizes.values())

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self._sizes[storage] = (storage := result.untyped_storage()).nbytes()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return result
