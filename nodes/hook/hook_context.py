"""Which hook handles the run in progress, so that nested hooks never correct the same step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

Shapes = Sequence[Sequence[int]]


@dataclass
class HookContext:
    """If `is_overridable`, a hook further in takes the run over, and sets `was_overridden`."""

    shapes: Shapes | None
    is_overridable: bool
    was_overridden: bool = False

    @contextmanager
    def activate(self) -> Iterator[Self]:
        token = current_hook_context.set(self)
        try:
            yield self
        finally:
            current_hook_context.reset(token)


current_hook_context: ContextVar[HookContext | None] = ContextVar("dcw_hook", default=None)
