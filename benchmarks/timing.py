"""Times functions against each other."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch


def time_repeated(
    functions: Mapping[str, Callable[[], object]], device: str = "cpu", seconds: float = 0.2
) -> dict[str, float]:
    """Median seconds per call. The functions are interleaved, so that load affects them equally."""
    round_count = 5
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(round_count):
        for name, call in functions.items():
            _time_call(call, device)
            deadline = time.perf_counter() + seconds / round_count
            while time.perf_counter() < deadline:
                times[name].append(_time_call(call, device))
    return {name: statistics.median(values) for name, values in times.items()}


def time_alternating(
    functions: Mapping[str, Callable[[], object]], device: str = "cpu", round_count: int = 15
) -> dict[str, float]:
    """Median seconds per call, alternating call by call so that each starts with cold caches."""
    times = [[_time_call(call, device) for call in functions.values()] for _ in range(round_count)]
    return dict(zip(functions, map(statistics.median, zip(*times, strict=True)), strict=True))


def _time_call(call: Callable[[], object], device: str) -> float:
    start = time.perf_counter()
    call()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def describe_hardware(device: str = "cpu") -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    name = next(names, platform.processor())
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"
