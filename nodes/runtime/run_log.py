"""The weights that the latest runs applied, for DCW Schedule Plot."""

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from ...dcw_core.correction import AppliedWeights
from .context import SamplingContext

_MAX_RUN_COUNT = 16


@dataclass(frozen=True)
class LoggedRun:
    """`key` is from `get_run_key`, on the user's sigmas. `sigmas` are those that were sampled."""

    key: tuple[Any, ...]
    sigmas: Sequence[float]
    weights: AppliedWeights
    summary: str
    serial_number: int = field(default_factory=count().__next__)


logged_runs: deque[LoggedRun] = deque(maxlen=_MAX_RUN_COUNT)


def get_run_key(context: SamplingContext, sigmas: Sequence[float]) -> tuple[Any, ...]:
    """The base model is held weakly, so that the log does not keep it in memory."""
    return weakref.ref(context.model.model), context.sampler_name, tuple(sigmas)


def find_latest_run(context: SamplingContext) -> LoggedRun | None:
    """Return the latest run with the base model, the sampler and the sigmas of `context`."""
    key = get_run_key(context, context.sigmas)
    return next((run for run in reversed(logged_runs) if run.key == key), None)
