"""Corrects one pass of a pipeline over its scheduler's timesteps."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..correction import Corrector
from ..distillation import get_distillation_skip_reason
from ..dry_run import RehearsalError
from ..schedules.default import DEFAULT
from ..schedules.schedule import Schedule
from .context import PipelineContext
from .schedulers import SchedulerAdapter

logger = logging.getLogger("dcw-sampling")


class PipelineOptions(NamedTuple):
    """The arguments of `enable_dcw`."""

    strength: float
    schedule: Schedule
    model_kind: str


class PipelineRun:
    """Lives from the scheduler's first step in a call to its last."""

    def __init__(
        self,
        context: PipelineContext,
        options: PipelineOptions,
        timestep: Tensor,
        sample: Tensor,
        step_options: Mapping[str, Any],
    ) -> None:
        """Take the arguments of the first `scheduler.step`, which must not have run yet."""
        self._context, self._adapter = context, SchedulerAdapter(context.pipeline.scheduler)
        self._next_index = self._adapter.find_step_index(timestep)
        self._corrector: Corrector | None = None
        try:
            self._corrector = self._build_corrector(options, sample, step_options)
        except RehearsalError as error:
            logger.warning("DCW: Skipped: %s.", str(error).removesuffix("."))
        self._inpainting = context.get_inpainting(sample) if self._corrector else None

    @property
    def is_finished(self) -> bool:
        return self._next_index >= len(self._adapter.scheduler.timesteps)

    def begin_step(self, timestep: Tensor) -> None:
        """Call it before each `scheduler.step`."""
        if self._corrector and self._adapter.find_step_index(timestep) != self._next_index:
            raise RuntimeError(
                f"{type(self._context.pipeline).__name__} does not take each scheduler step once "
                "and in order, so DCW cannot correct it. Call disable_dcw."
            )
        self._next_index += 1

    def end_step(self, model_output: Tensor, sample: Tensor, result: Tensor) -> Tensor:
        """Return the corrected `result` of the step from `sample`, in the scheduler's layout."""
        corrector, context, index = self._corrector, self._context, self._next_index - 1
        if corrector is None or index + 1 >= len(self._adapter.sigmas):
            return result
        sigma, sigma_next = self._adapter.sigmas[index : index + 2]

        def correct(start: Tensor, denoised: Tensor, end: Tensor) -> Tensor:
            denoised, mask = context.unpack(denoised), None
            if self._inpainting:  # As in ComfyUI, the prediction for the kept area is the image.
                mask, image = (tensor.to(denoised) for tensor in self._inpainting)
                denoised = image.lerp(denoised, mask)
            corrector.begin(denoised, sigma, context.unpack(start))
            corrected = corrector.end(context.unpack(end), sigma_next, mask)
            return context.pack(corrected, end.ndim)

        return self._adapter.correct_step(index, model_output, sample, result, correct)

    def _build_corrector(
        self, options: PipelineOptions, sample: Tensor, step_options: Mapping[str, Any]
    ) -> Corrector:
        """Raise a RehearsalError if the run must be skipped."""
        adapter, schedule, first_index = self._adapter, options.schedule, self._next_index
        # SDXL's refiner resumes a run at `denoising_start`. Plain img2img has no earlier stage.
        resumes = self._context.arguments.get("denoising_start") is not None
        step_count = len(adapter.scheduler.timesteps) - (0 if resumes else first_index)
        evidence = self._context.get_evidence(step_count)
        if schedule == DEFAULT and (
            reason := get_distillation_skip_reason(evidence, options.model_kind)
        ):
            raise RehearsalError(reason)
        if not self._context.has_known_layout(sample):
            raise RehearsalError(f"a latent of shape {list(sample.shape)} has an unknown layout")
        # A pipeline has no ComfyUI model family to check a calibrated schedule against.
        conditions = adapter.get_conditions(
            guidance=evidence.guidance, resumes=resumes, family=schedule.family
        )
        corrector = schedule.corrector(
            adapter.sigmas[first_index:],
            conditions,
            sampler=adapter.build_sampler(first_index, step_options),
            strength=options.strength,
        )
        logger.info("DCW: Correcting with the %s.", schedule.describe())
        return corrector
