"""Draws the sweep's random runs, and scores each against its baseline."""

import math
import random
from dataclasses import replace
from typing import NamedTuple

import torch

from .environment import Environment
from .metrics import compute_snr
from .models import MIXTURES
from .patches import PATCHES
from .run_config import Correction, Patch, RunConfig
from .sampling import RunResult, sample_reference, sample_run

TOLERANCE_DB = 1.0
_LATENT_MODELS = ("flowers-dit", "scenes-unet")
# The choices for each parameter of a patch, in the order of `patches.PATCHES`.
_PATCH_VALUES: dict[str, tuple[tuple[float, ...], ...]] = {
    "APG": ((0.0, 1.0), (5.0, 15.0), (-0.75, -0.5, 0.0, 0.5)),
    "RescaleCFG": ((0.5, 0.7, 1.0),),
    "PAG": ((1.5, 3.0),),
    "guidance interval": ((0.0, 0.1, 0.25), (0.5, 0.7, 0.9)),
    "late prompt": ((0.2, 0.5),),
    "prompt switch": ((0.2, 0.5, 0.7),),
    "scheduled LoRA": ((0.2, 0.5), (0.0, 1.0), (0.5, -0.5)),
    "LazyCache": ((0.1, 0.2, 0.35),),
    "EasyCache": ((0.1, 0.2, 0.35),),
}


class Outcome(NamedTuple):
    """SNRs are in dB, and are NaN for a run that DCW did not change.

    Attributes:
        baseline_snr: The mean over the baseline's images.
        snr: The same with DCW. It is -inf if the run raised an error.
        median_gain: The median image's gain. It ignores an image that switches mode.
        call_ratio: Model calls with DCW, relative to the baseline's.
    """

    config: RunConfig
    status: str
    baseline_snr: float = math.nan
    snr: float = math.nan
    median_gain: float = math.nan
    call_ratio: float = 1.0

    @property
    def is_changed(self) -> bool:
        return not math.isnan(self.snr)

    @property
    def gain(self) -> float:
        return self.snr - self.baseline_snr if self.is_changed else 0.0


def draw_run(family: str, seed: int) -> RunConfig:
    """A random run of the "mixture" or "latent" family. `seed` also seeds its noise."""
    from comfy.samplers import SAMPLER_NAMES, SCHEDULER_NAMES

    generator = random.Random(f"{family} {seed}")
    choose = generator.choice
    model = choose(MIXTURES if family == "mixture" else _LATENT_MODELS)
    # Only the UNet has the middle block that PAG perturbs.
    patch_names = [name for name in PATCHES if name != "PAG" or model == "scenes-unet"]
    patch_name = "none" if generator.random() < 0.2 else choose(patch_names)
    return RunConfig(
        model,
        guidance=choose((1.0, 2.5, 4.0, 5.0, 7.0, 10.0, 15.0)),
        seed=seed,
        image_count=8 if family == "mixture" else 2,
        # Most workflows use euler.
        sampler="euler" if generator.random() < 0.2 else choose(SAMPLER_NAMES),
        scheduler=choose(SCHEDULER_NAMES),
        steps=choose((4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 50)),
        denoise=choose((1.0, 1.0, 1.0, 0.75, 0.5)),
        patch=Patch(patch_name, tuple(map(choose, _PATCH_VALUES.get(patch_name, ())))),
    )


def score_run(baseline: RunConfig, correction: Correction, environment: Environment) -> Outcome:
    """Sample with DCW, and only if that changed the run, its baseline and reference solution."""
    config = replace(baseline, correction=correction)
    corrected = _try_run(config, environment)
    if isinstance(corrected, RunResult) and corrected.is_skipped:
        return Outcome(config, corrected.status)
    original = _try_run(baseline, environment)
    if isinstance(original, Exception) or not original.samples.isfinite().all():
        return Outcome(config, "The built-in sampler fails without DCW.")
    if isinstance(corrected, Exception):
        return Outcome(config, f"Error: {corrected!r}", 0.0, -math.inf, -math.inf)
    if torch.equal(corrected.samples, original.samples):
        return Outcome(config, corrected.status)

    def compare_runs(reference_calls: int) -> Outcome:
        before, after = (
            compute_snr(
                result.samples,
                sample_reference(config, result.sigmas, environment, reference_calls),
            )
            for result in (original, corrected)
        )
        return Outcome(
            config,
            corrected.status,
            baseline_snr=float(before.mean()),
            snr=float(after.mean()),
            median_gain=float((after - before).quantile(0.5)),
            call_ratio=corrected.call_count / original.call_count,
        )

    reference_calls = _get_reference_calls(config)
    outcome = compare_runs(reference_calls)
    # A loss at a high SNR may be the reference's own error. Thinning is expected to lose there.
    if outcome.gain < -TOLERANCE_DB and not config.is_stochastic and outcome.call_ratio >= 1:
        return compare_runs(3 * reference_calls)
    return outcome


def _get_reference_calls(config: RunConfig) -> int:
    if config.model not in MIXTURES:
        return max(48, 2 * config.steps)
    # After a change of prompt the mixture's posterior moves to another component almost
    # discontinuously. The solver reaches 25 dB there with 100 calls, and 85 dB with no patch.
    return 400 if config.patch.name in ("late prompt", "prompt switch") else 100


def _try_run(config: RunConfig, environment: Environment) -> RunResult | Exception:
    """Some built-in samplers raise an error on some sigmas."""
    try:
        return sample_run(config, environment)
    except (RuntimeError, ValueError, IndexError, ArithmeticError) as error:
        return error
