"""Patches a pipeline's class, and for the duration of each call its scheduler's `step`."""

import dataclasses
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import wraps
from types import MethodType
from typing import Any
from unittest.mock import patch

from torch import Tensor

from ..distillation import MODEL_KINDS
from ..schedules.default import DEFAULT
from ..schedules.schedule import Schedule
from ..validation import Finite, validate_choice, validate_value
from .context import PipelineContext
from .run import PipelineOptions, PipelineRun, logger
from .schedulers import get_unsupported_reason


def enable_dcw(
    pipeline: Any, *, strength: float = 1.0, schedule: Schedule = DEFAULT, model_kind: str = "auto"
) -> None:
    """Correct every later call of `pipeline`. Calling it again replaces the options.

    Args:
        pipeline: A diffusers pipeline.
        strength: Multiplies the whole correction. 0 leaves the result bit-identical.
        schedule: The source of the weights.
        model_kind: "auto", "ordinary" or "distilled". The default schedule skips distilled models.

    Raises:
        ValueError: The pipeline's scheduler is not supported.
    """
    validate_choice("model_kind", model_kind, MODEL_KINDS)
    if not isinstance(schedule, Schedule):
        raise TypeError(f"schedule must be a Schedule, not {type(schedule).__name__}.")
    if not hasattr(pipeline, "scheduler"):
        raise TypeError(f"pipeline must have a scheduler, and {type(pipeline).__name__} has none.")
    if reason := get_unsupported_reason(pipeline.scheduler):
        raise ValueError(reason)
    options = PipelineOptions(validate_value("strength", strength, Finite), schedule, model_kind)
    disable_dcw(pipeline)
    if options.strength:
        pipeline.__class__ = _create_subclass(type(pipeline), options)


def disable_dcw(pipeline: Any) -> None:
    """Undo `enable_dcw`. It does nothing to a pipeline without DCW."""
    pipeline.__class__ = getattr(pipeline, "_dcw_base_class", type(pipeline))


def _create_subclass(base: Any, options: PipelineOptions) -> type:
    """Python looks `__call__` up on the class, so an instance attribute cannot replace it."""

    @wraps(base.__call__)
    def call(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as patches:
            if reason := get_unsupported_reason(pipeline.scheduler):
                logger.warning("DCW: Skipped: %s", reason)
            else:
                arguments = _bind_arguments(base.__call__, pipeline, *args, **kwargs)
                _patch_call(patches, PipelineContext(pipeline, arguments), options)
            return base.__call__(pipeline, *args, **kwargs)

    # `save_pretrained` and the auto pipelines read the class's name.
    members = {"__call__": call, "__module__": base.__module__, "_dcw_base_class": base}
    return type(base.__name__, (base,), members)


def _patch_call(patches: ExitStack, context: PipelineContext, options: PipelineOptions) -> None:
    run: PipelineRun | None = None

    def prepare_latents(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        context.latent_arguments = _bind_arguments(original, *args, **kwargs)
        context.latent_results = original(*args, **kwargs)
        return context.latent_results

    def prepare_mask_latents(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        results = original(*args, **kwargs)
        context.mask = results[0]
        return results

    def step(
        original: Callable[..., Any],
        model_output: Tensor,
        timestep: Tensor,
        sample: Tensor,
        **step_options: Any,
    ) -> Any:
        nonlocal run
        if run is None or run.is_finished:
            run = PipelineRun(context, options, timestep, sample, step_options)
        run.begin_step(timestep)
        output = original(model_output, timestep, sample, **step_options)
        corrected = run.end_step(model_output, sample, output[0])
        if isinstance(output, tuple):
            return corrected, *output[1:]
        return dataclasses.replace(output, prev_sample=corrected)

    patches.enter_context(_wrap_method(context.pipeline, prepare_latents))
    patches.enter_context(_wrap_method(context.pipeline, prepare_mask_latents))
    patches.enter_context(_wrap_method(context.pipeline.scheduler, step))


def _wrap_method(owner: Any, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Route `owner`'s method of the same name, if any, through `wrapper(original, ...)`."""
    name = wrapper.__name__
    if not hasattr(type(owner), name):
        return nullcontext()
    original, unbound = getattr(owner, name), getattr(type(owner), name)

    @wraps(unbound)  # Pipelines inspect the signature of `step`.
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self is not owner:  # A deep copy, such as the dry run's.
            return unbound(self, *args, **kwargs)
        return wrapper(original, *args, **kwargs)

    return patch.object(owner, name, MethodType(method, owner))


def _bind_arguments(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments
