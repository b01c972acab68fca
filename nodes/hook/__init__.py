"""Hooks ComfyUI's sampling loop, so that a `Corrector` gets the start and the end of each step.

`attach` puts a handler on a sampler or a model. The handler gets each `Run`, and samples it with a
corrector. `loop` intercepts the sampler's model calls and callbacks, and one of the `adapters`
turns them into the corrector's `begin` and `end`.
"""

from .attach import get_handler, is_attached, patch_model, wrap_sampler
from .proxy import ModelProxy
from .run import Run, RunResult

__all__ = [
    "ModelProxy",
    "Run",
    "RunResult",
    "get_handler",
    "is_attached",
    "patch_model",
    "wrap_sampler",
]
