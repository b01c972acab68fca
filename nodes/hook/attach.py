"""Puts a handler on a sampler, or on a model for whichever sampler runs it."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import Tensor

from .hook_context import HookContext, Shapes, current_hook_context
from .run import Run
from .samplers import UncorrectableSamplerError, get_sampler_chain, validate_sampler

PATCH_KEY = "dcw-sampling"
# Samples the run, and returns its result. Wherever one is taken, None means off.
Handler = Callable[[Run], Tensor]


def patch_model(model: Any, handler: Handler | None, *, is_required: bool = True) -> Any:
    """A clone of `model` that is handled under any sampler. It replaces an earlier patch.

    A sampler that cannot be hooked is refused if `is_required`, and otherwise runs unhandled.
    """
    patched = model.clone()
    patched.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, PATCH_KEY)
    # An empty list does nothing to a run, but distinguishes a disabled node from no node.
    patches = [] if handler is None else [_OuterSampleWrapper(handler, is_required)]
    patched.wrappers.setdefault(WrappersMP.OUTER_SAMPLE, {})[PATCH_KEY] = patches
    return patched


def wrap_sampler(sampler: Any, handler: Handler | None) -> Any:
    """A copy of `sampler` whose runs are handled. It overrides a patch and any earlier wrapper."""
    if handler is None and not hasattr(sampler, "sampler_function"):
        return sampler
    return _hook_sampler(sampler, handler, is_overridable=False, shapes=None)


def get_handler(model: Any, sampler: Any) -> Handler | None:
    """The handler that a run of `model` with `sampler` would get."""
    if handlers := _get_sampler_handlers(sampler):
        return handlers[0]
    patches = model.get_wrappers(WrappersMP.OUTER_SAMPLE, PATCH_KEY)
    return patches[0].handler if patches else None


def is_attached(model: Any, sampler: Any) -> bool:
    """Whether `model` or `sampler` has a handler, or was given None for one."""
    is_patched = PATCH_KEY in model.wrappers.get(WrappersMP.OUTER_SAMPLE, {})
    return is_patched or bool(_get_sampler_handlers(sampler))


def _get_sampler_handlers(sampler: Any) -> list[Handler | None]:
    functions = [getattr(inner, "sampler_function", None) for inner in get_sampler_chain(sampler)]
    return [vars(f)["dcw_handler"] for f in functions if hasattr(f, "dcw_handler")]


@dataclass(frozen=True, eq=False)
class _OuterSampleWrapper:
    handler: Handler
    is_required: bool

    def __call__(
        self, executor: Any, noise: Any, latent_image: Any, sampler: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if self.is_required or hasattr(sampler, "sampler_function"):
            shapes = kwargs.get("latent_shapes")
            sampler = _hook_sampler(sampler, self.handler, is_overridable=True, shapes=shapes)
        return executor(noise, latent_image, sampler, *args, **kwargs)


def _hook_sampler(
    sampler: Any, handler: Handler | None, *, is_overridable: bool, shapes: Shapes | None
) -> Any:
    validate_sampler(sampler)
    inner, hooked = copy.copy(sampler), copy.copy(sampler)

    @functools.wraps(inner.sampler_function)
    def hooked_function(model: Any, x: Tensor, sigmas: Tensor, *args: Any, **kwargs: Any) -> Any:
        outer = current_hook_context.get()
        if outer is not None and outer.is_overridable:
            outer.was_overridden = True
        if handler is None or (outer is not None and not outer.is_overridable):
            with HookContext(shapes=None, is_overridable=False).activate():
                return inner.sampler_function(model, x, sigmas, *args, **kwargs)
        if not hasattr(model, "inner_model"):
            raise UncorrectableSamplerError(inner, "its wrapper hides the model")
        kwargs.update(zip(("extra_args", "callback", "disable")[: len(args)], args, strict=True))
        latent_shapes = (outer.shapes if outer else shapes) or _get_packed_shapes(model.inner_model)
        run = Run(inner, model, x, sigmas, kwargs, latent_shapes or [x.shape], is_overridable)
        return handler(run)

    vars(hooked_function)["dcw_handler"] = handler
    hooked.sampler_function = hooked_function
    return hooked


def _get_packed_shapes(guider: Any) -> Shapes | None:
    """A sampler is not passed the shapes, but a model that unpacks its latent is."""
    for conds in guider.conds.values():
        for cond in conds or ():
            if "latent_shapes" in cond.get("model_conds", {}):
                return list(cond["model_conds"]["latent_shapes"].cond)
    return getattr(guider.inner_model, "latent_shapes", None)
