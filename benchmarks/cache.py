"""An on-disk cache of results, which makes every benchmark resumable."""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class DiskCache:
    """Stores tensors and primitives under the hash of a key's `repr`. Processes may share it."""

    directory: Path

    def get_or_compute[Value](self, key: object, compute: Callable[[], Value]) -> Value:
        path = self.directory / f"{hash_bytes([repr(key).encode()])}.pt"
        if not path.exists():
            self.directory.mkdir(parents=True, exist_ok=True)
            temporary_path = path.with_suffix(f".{os.getpid()}")
            torch.save(compute(), temporary_path)
            temporary_path.replace(path)
        value: Value = torch.load(path)
        return value


def hash_bytes(chunks: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(chunks)).hexdigest()[:24]
