"""Automatic calibrations on disk, by the run's settings and the model's fingerprint."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from torch import Tensor

from ...dcw_core import Schedule, storage
from .. import schedule_paths
from ..runtime.context import SamplingContext
from ..runtime.denoiser import is_builtin_guider
from .fingerprint import is_same_fingerprint

_DIRECTORY = "auto"


class StoredFit(NamedTuple):
    """`location` is its file's name. `error` says why a calibration failed."""

    schedule: Schedule
    fingerprint: Tensor
    location: str = "memory"
    error: str = ""


# By settings key: failed calibrations, and fits that could not be saved.
_fits_in_memory: dict[str, list[StoredFit]] = defaultdict(list)


def get_settings_key(
    context: SamplingContext, shapes: Sequence[Sequence[int]], mask: Tensor | None, attempt: int
) -> str:
    """Return a hash of what a fit depends on besides the model's predictions."""
    # Each factor of 4 in a mask's area is another configuration, so a small one affects no other.
    area = 1.0 if mask is None else max(float(mask.mean()), 1e-9)
    settings = (
        (context.conditions.family, context.sampler_name, context.sampler_options, attempt),
        [f"{sigma:.6g}" for sigma in context.sigmas],
        [tuple(shape[1:]) for shape in shapes],
        # A model may respond little to the fingerprint's prompt. A scheduled CFG is not constant.
        context.conditions.guidance if is_builtin_guider(context.guider) else None,
        math.ceil(-math.log(area, 4)),
    )
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:12]


def find_fit(key: str, fingerprint: Tensor, warnings: list[str]) -> StoredFit | None:
    """Return the fit for this configuration. `warnings` gets a sentence for each damaged file."""
    fits = list(_fits_in_memory[key])
    for name in schedule_paths.list_names():
        is_candidate = name.startswith(f"{_DIRECTORY}/") and f"_{key}_" in name
        if is_candidate and (path := schedule_paths.find_file(name)):
            try:
                fits.append(StoredFit(storage.load(path), storage.load_fingerprint(path), name))
            except (OSError, ValueError):
                warnings.append(f"{name} is damaged, and was not used.")
    return next((fit for fit in fits if is_same_fingerprint(fingerprint, fit.fingerprint)), None)


def save_fit(key: str, fingerprint: Tensor, schedule: Schedule, context: SamplingContext) -> str:
    """Store the fit, and return a sentence that says where."""
    model = PurePath(context.files.models[0]).stem if context.files.models else "model"
    label = f"{model[:40]}_{context.sampler_name[:30]}_{context.step_count}"
    stem = re.sub(r"\W+", "-", f"{label}_{key}", flags=re.ASCII)
    try:
        directory = schedule_paths.get_output_directory() / _DIRECTORY
        return f"Saved as {_DIRECTORY}/{storage.save(schedule, directory, stem, fingerprint).name}."
    except OSError as error:
        keep_in_memory(key, StoredFit(schedule, fingerprint))
        return f"It could not be saved ({error.strerror}), so lasts until a restart."


def keep_in_memory(key: str, fit: StoredFit) -> None:
    _fits_in_memory[key].append(fit)
