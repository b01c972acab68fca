"""Measures the tensor memory that a call allocates."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile


class MemoryUsage(NamedTuple):
    """`retained_bytes` are those that are still allocated while the call's result is alive."""

    retained_bytes: int
    peak_bytes: int


def measure_memory(call: Callable[[], object], device: str) -> MemoryUsage:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        _result = call()
        retained, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        return MemoryUsage(retained - before, peak - before)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        _result = call()
    assert trace.profiler is not None
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    totals = [0, *accumulate(event.nbytes() for event in events if event.name() == "[memory]")]
    return MemoryUsage(totals[-1], max(totals))
