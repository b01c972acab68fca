"""Replaces a sampling call's sigmas by fewer of them, and corrects that run."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from torch import Tensor

from ...dcw_core.controller.step_placement import get_reduced_step_count, select_steps
from ...dcw_core.validation import Finite, validate_value
from .context import SamplingContext
from .handler import CorrectionHandler
from .outer_sample import OuterSampleCall, OuterSampleHandler

MAX_SPEEDUP = 10.0


@dataclass(frozen=True)
class AccelerationHandler(OuterSampleHandler):
    speedup: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_value("speedup", self.speedup, Finite, ge=1, le=MAX_SPEEDUP)

    def plan_run(self, context: SamplingContext) -> tuple[list[int], CorrectionHandler]:
        """Return the indices of the sigmas to sample on, and the handler that corrects that run."""
        all_indices = list(range(len(context.sigmas)))
        handler = CorrectionHandler(model_kind=self.model_kind, status=self.status)
        if handler.resolve(context).skip_reason:
            return all_indices, handler
        profile = context.profile_sampler()
        # History does not predict injected noise, so an ancestral sampler converges more slowly.
        speedup = math.sqrt(self.speedup) if profile.is_ancestral else self.speedup
        boundaries, retention = _find_boundary_indices(context), profile.noise_retention
        indices = select_steps(context.sigmas, context.conditions, retention, speedup, boundaries)
        note = ""
        if len(indices) - 1 > get_reduced_step_count(context.step_count, self.speedup):
            cause = " around a change of prompt, ControlNet or LoRA" * bool(boundaries)
            cause = " with a sampler that adds noise" * profile.is_ancestral or cause
            note = f"Fewer steps{cause} would harm the image."
        # The original run was checked. Fewer steps would count as evidence of distillation.
        handler = replace(
            handler, requested_sigmas=context.sigmas, note=note, checks_skip_reasons=False
        )
        is_skipped = handler.resolve(context.select_sigmas(indices)).skip_reason
        return all_indices if is_skipped else indices, handler

    def handle_call(self, call: OuterSampleCall, context: SamplingContext, sigmas: Tensor) -> Any:
        indices, handler = self.plan_run(context)
        with select_guidance_scales(call.guider, indices):
            return call.execute(handler.wrap_sampler(context.sampler), sigmas[indices])


@contextmanager
def select_guidance_scales(guider: Any, indices: Sequence[int]) -> Iterator[None]:
    """While in use, a guider with one `cfg` per step holds only those of the steps that run."""
    scales = getattr(guider, "cfg", None)
    if not isinstance(scales, list) or len(scales) < indices[-1]:
        yield
        return
    guider.cfg = [scales[index] for index in indices[:-1]]
    try:
        yield
    finally:
        guider.cfg = scales


def _find_boundary_indices(context: SamplingContext) -> set[int]:
    """Return the index of each σ at which a prompt, a ControlNet or a keyframe begins or ends."""
    ranges = []
    for cond in chain(*context.guider.original_conds.values()):
        for prefix in ("", "clip_"):
            start, end = (cond.get(f"{prefix}{name}_percent") for name in ("start", "end"))
            ranges.append((start or 0.0, 1.0 if end is None else end))
        for hook in getattr(cond.get("hooks"), "hooks", ()):
            ranges += [(keyframe.start_percent, 1.0) for keyframe in hook.hook_keyframe.keyframes]
        control = cond.get("control")
        while control is not None:
            ranges.append(control.timestep_percent_range)
            control = control.previous_controlnet
    to_sigma = context.conditions.get_sigma_at_percent
    active = [
        [to_sigma(start) >= sigma >= to_sigma(end) for start, end in ranges]
        for sigma in context.sigmas[:-1]
    ]
    return {index for index in range(1, len(active)) if active[index] != active[index - 1]}
