"""Calibrates inside whichever node samples, once for each configuration, and stores the result."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import comfy.sample
from torch import Tensor

from ...dcw_core import DEFAULT, Schedule, Table
from ..hook.samplers import get_innermost_sampler
from ..runtime.context import SamplingContext
from ..runtime.handler import CorrectionHandler
from ..runtime.outer_sample import OuterSampleCall, OuterSampleHandler
from ..runtime.runner import Runner, derive_seed
from ..status import logger
from . import fit_store
from .calibrate import FIT_COST_TEXT, calibrate, format_summary
from .fingerprint import get_fingerprint


@dataclass(frozen=True)
class AutoCalibrationHandler(OuterSampleHandler):
    attempt: int = 1

    def handle_call(self, call: OuterSampleCall, context: SamplingContext, sigmas: Tensor) -> Any:
        handler = self._create_handler(DEFAULT, "")
        if not handler.resolve(context).skip_reason:  # Otherwise the default reports the reason.
            unwrapped = replace(context, sampler=get_innermost_sampler(context.sampler))
            handler = self._find_or_calibrate(unwrapped, call)
        return call.execute(handler.wrap_sampler(context.sampler), sigmas)

    def _find_or_calibrate(
        self, context: SamplingContext, call: OuterSampleCall
    ) -> CorrectionHandler:
        mask, warnings = call.options.get("denoise_mask"), list[str]()
        key = fit_store.get_settings_key(context, call.shapes, mask, self.attempt)
        if (fingerprint := get_fingerprint(context, call)) is None:
            reason = "the model does not run on a small test input. DCW Calibrate needs none."
            return self._create_handler(DEFAULT, f"Not calibrated: {reason}")
        if fit := fit_store.find_fit(key, fingerprint, warnings):
            text = fit.error or _describe_fit(fit.schedule, f"the calibration in {fit.location}")
            return self._create_handler(fit.schedule, text)
        self.status.show(f"Calibrating this configuration, once. It takes {FIT_COST_TEXT}.")
        try:
            schedule, _, details = calibrate(Runner(context, partial(_launch_trial, call)))
        except ValueError as error:
            reason = f"Not calibrated: {error}. Raise attempt to try again."
            fit_store.keep_in_memory(key, fit_store.StoredFit(DEFAULT, fingerprint, error=reason))
            return self._create_handler(DEFAULT, reason)
        logger.info("DCW: %s", details)
        save_note = fit_store.save_fit(key, fingerprint, schedule, context)
        text = " ".join([_describe_fit(schedule, "a new calibration"), *warnings, save_note])
        return self._create_handler(schedule, text)

    def _create_handler(self, schedule: Schedule, text: str) -> CorrectionHandler:
        """`text` follows the default's name in the status, and replaces any other schedule's."""
        handler = CorrectionHandler(schedule, self.strength, self.model_kind, status=self.status)
        is_default = schedule == DEFAULT
        return replace(handler, note=text) if is_default else replace(handler, schedule_label=text)


def _launch_trial(call: OuterSampleCall, sampler: Any, sigmas: Tensor, noise_index: int) -> Any:
    seed = call.options.get("seed")
    if noise_index:
        seed = derive_seed(seed or 0, noise_index)
        # As strong as the call's own noise, which is 0 in a later stage.
        noise = comfy.sample.prepare_noise(call.noise, seed).to(call.noise)
        call = replace(call, noise=noise * call.noise.square().mean().sqrt())
    return call.execute_trial(sampler, sigmas, call.guider.conds, seed=seed)


def _describe_fit(schedule: Schedule, origin: str) -> str:
    if isinstance(schedule, Table) and schedule.gain is not None:
        return f"{origin}. {format_summary(schedule.gain)}"
    return f"Nothing better was found by {origin}."
