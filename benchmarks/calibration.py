"""Calibrate random configurations, and evaluate each fit on other seeds and prompts.

Results are cached, so the command resumes.
"""

import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from devtools import comfyui
from devtools.latent_models.networks import SPECS
from devtools.runs import create_run_inputs, sample_latent

from .environment import Environment, add_run_options, create_parser, start_environment
from .metrics import compute_snr
from .models import MIXTURES, load_model
from .run_config import RunConfig
from .sampling import sample_reference
from .tables import print_header, print_row

_SAMPLERS = ("euler", "euler", "euler", "dpmpp_2m", "uni_pc", "euler_ancestral", "er_sde")
_MAX_LOSS_DB, _MAX_REPORT_ERROR_DB = 0.5, 1.5


class Outcome(NamedTuple):
    """Gains over the default, in dB. Both are 0 where calibration kept the default."""

    config: RunConfig
    reported_gain: float
    held_out_gain: float


def draw_config(is_latent: bool, seed: int) -> RunConfig:
    """Its batch has about as many values as SD 1.5's latent of a 512 × 512 image, or more."""
    generator = random.Random(seed)
    model = generator.choice(list(SPECS) if is_latent else MIXTURES)
    is_flow = model in ("mixture-flow", "flowers-dit")
    return RunConfig(
        model,
        guidance=generator.choice([1.0, 2.0, 4.0, 7.0, 10.0]),
        seed=seed,
        image_count={"flowers-dit": 3, "scenes-unet": 8}.get(model, 16),
        sampler=generator.choice(_SAMPLERS),
        scheduler=generator.choice(["simple", "beta", "normal" if is_flow else "karras"]),
        steps=generator.choice([4, 5, 6, 8, 10] if is_latent else [4, 5, 6, 8, 10, 12, 20]),
    )


def get_held_out_config(config: RunConfig) -> RunConfig:
    """Another seed, which also picks other classes, and at least twice the images."""
    factor = 4 if config.model in MIXTURES else 2
    return replace(config, seed=config.seed + 5, image_count=factor * config.image_count)


def get_run_arguments(config: RunConfig, environment: Environment) -> dict[str, Any]:
    """The arguments of `devtools.runs.create_run_inputs`."""
    from devtools.latent_models.comfy_models import create_label_conditioning

    model = load_model(config.model, environment.model_directory)
    prompt = model.create_prompt(config.image_count, config.seed)
    return {
        "model": model.patcher,
        "latent": {"samples": torch.zeros(config.image_count, *model.latent_shape)},
        "sampler": config.sampler,
        "scheduler": config.scheduler,
        "steps": config.steps,
        "cfg": config.guidance,
        "prompts": (prompt, create_label_conditioning([0])),
    }


def evaluate_schedule(schedule: Any, config: RunConfig, environment: Environment) -> Tensor:
    """Each image's SNR under `schedule`, or under the default if that is None."""
    arguments = get_run_arguments(config, environment)
    sigmas = create_run_inputs(**arguments)["sigmas"].tolist()
    reference = sample_reference(config, sigmas, environment, max(48, 6 * config.steps))
    options = {"schedule": schedule, "model_kind": "ordinary"}
    arguments["model"] = comfyui.execute_node("DCWApply", model=arguments["model"], **options)
    return compute_snr(sample_latent(seed=config.seed, **arguments), reference)


def measure_gains(config: RunConfig, environment: Environment) -> tuple[float, float]:
    """The gain that DCW Calibrate reports, and the gain on held-out seeds and prompts."""
    inputs = create_run_inputs(**get_run_arguments(config, environment))
    schedule = comfyui.execute_node(
        "DCWCalibrate", seed=config.seed, model_kind="ordinary", **inputs
    )
    if schedule.kind == "default":
        return 0.0, 0.0
    evaluate = partial(
        evaluate_schedule, config=get_held_out_config(config), environment=environment
    )
    return schedule.gain, float((evaluate(schedule) - evaluate(None)).mean())


def print_report(outcomes: Sequence[Outcome]) -> None:
    groups: dict[str, Callable[[RunConfig], bool]] = {
        "All": lambda config: True,
        "Mixtures": lambda config: config.model in MIXTURES,
        "Latent models": lambda config: config.model not in MIXTURES,
        "CFG 1 or 2": lambda config: config.guidance <= 2,
        "CFG 4 to 10": lambda config: config.guidance > 2,
        "4 to 8 steps": lambda config: config.steps <= 8,
        "10 to 20 steps": lambda config: config.steps > 8,
        "Stochastic samplers": lambda config: config.is_stochastic,
    }
    print_header(
        *("Configurations", "Count", "Fits kept", "Mean gain of those", "Worst", "Best"),
        f"Over {_MAX_LOSS_DB} dB below the default",
        f"Reported within {_MAX_REPORT_ERROR_DB} dB",
    )
    for name, is_member in groups.items():
        if members := [outcome for outcome in outcomes if is_member(outcome.config)]:
            gains = [member.held_out_gain for member in members if member.reported_gain]
            errors = [abs(member.reported_gain - member.held_out_gain) for member in members]
            print_row(
                *(name, len(members), len(gains)),
                *(f"{reduce(gains):+.1f} dB" if gains else "" for reduce in (fmean, min, max)),
                sum(gain < -_MAX_LOSS_DB for gain in gains),
                sum(error <= _MAX_REPORT_ERROR_DB for error in errors),
            )


def main() -> None:
    parser = create_parser(__doc__)
    add_run_options(parser, mixture_runs=90, latent_runs=10)
    parser.add_argument("--verbose", action="store_true", help="list every configuration")
    options = parser.parse_args()
    environment = start_environment(parser, options, options.models)
    warnings.filterwarnings("ignore", module="torchsde")

    latent_flags = [False] * options.mixture_runs + [True] * options.latent_runs * bool(
        options.models
    )
    outcomes = []
    for index, is_latent in enumerate(tqdm(latent_flags, disable=None)):
        config = draw_config(is_latent, options.seed + 10 * index)
        key = "calibration", config, environment.package_hash, environment.comfyui_version
        gains = environment.cache.get_or_compute(key, partial(measure_gains, config, environment))
        outcomes.append(Outcome(config, *gains))
        if options.verbose:
            print(f"{config}: reported {gains[0]:+.1f} dB, held out {gains[1]:+.1f} dB", flush=True)
    print_report(outcomes)


if __name__ == "__main__":
    main()
