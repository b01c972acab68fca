"""The rows of the latent models' table, by section."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from .latent_scores import IMAGE_COUNT, LatentScorer
from .run_config import EMBEDDED_SUFFIX, Correction, Patch, RunConfig
from .sampling import sample_run

BEST_BUILTIN = "best built-in"
# The deterministic samplers with one model call per step, other than euler and its equivalents.
_BASELINE_SAMPLERS = (
    *("dpmpp_2m", "res_multistep", "uni_pc", "uni_pc_bh2"),
    *("ipndm", "ipndm_v", "deis", "lms", "gradient_estimation"),
)
# Successive halving: each round's image count, and how many candidates it retains.
_RANKING_ROUNDS = ((1, 10), (4, 2), (IMAGE_COUNT, 1))
_LAZY_CACHE_THRESHOLDS = (0.1, 0.2, 0.35, 0.6)


class Row(NamedTuple):
    """`method` names the row's series in the chart. A row that is not decoded has only an SNR."""

    method: str
    config: RunConfig
    is_decoded: bool = True


def find_best_builtin(
    base: RunConfig, schedulers: Sequence[str], scorer: LatentScorer
) -> RunConfig:
    """The sampler and scheduler with the highest latent SNR in `base.steps` model calls."""
    candidates = [
        replace(base, sampler=sampler, scheduler=scheduler, image_count=1)
        for sampler, scheduler in product(_BASELINE_SAMPLERS, schedulers)
    ]
    # ddim_uniform can return more steps than were requested.
    candidates = [
        config
        for config in candidates
        if sample_run(config, scorer.environment).call_count <= base.steps
    ]
    for image_count, retained_count in _RANKING_ROUNDS:
        resized = [replace(config, image_count=image_count) for config in candidates]
        candidates = sorted(resized, key=scorer.measure_snr, reverse=True)[:retained_count]
    return candidates[0]


def list_euler_rows(base: RunConfig, _: LatentScorer) -> Iterator[Row]:
    for steps in (6, 10):
        yield Row("euler", replace(base, steps=steps))
        yield Row("DCW Apply", replace(base, steps=steps, correction=Correction()))
    for steps in (20, 32):
        yield Row("euler", replace(base, steps=steps))


def list_sampler_rows(base: RunConfig, _: LatentScorer) -> Iterator[Row]:
    for steps, sampler in product((6, 10), ("dpmpp_2m", "res_multistep", "uni_pc")):
        config = replace(base, sampler=sampler, steps=steps, correction=Correction())
        yield Row("DCW Apply, other sampler", config, is_decoded=False)


def list_robustness_rows(base: RunConfig, _: LatentScorer) -> Iterator[Row]:
    """APG with eta 0, threshold 15 and momentum -0.75; and a sampler that injects noise."""
    for name, config in (
        ("APG", replace(base, steps=15, patch=Patch("APG", (0.0, 15.0, -0.75)))),
        ("ancestral", replace(base, sampler="euler_ancestral")),
    ):
        yield Row(name, config)
        yield Row(f"{name}, DCW Apply", replace(config, correction=Correction()))


def list_embedded_rows(base: RunConfig, _: LatentScorer) -> Iterator[Row]:
    if base.model != "flowers-dit":
        return
    for steps in (6, 10):
        config = replace(base, model=base.model + EMBEDDED_SUFFIX, steps=steps)
        yield Row("DCW Apply, embedded guidance", replace(config, correction=Correction()))


def list_accelerate_rows(base: RunConfig, _: LatentScorer) -> Iterator[Row]:
    for speedup, steps in product((4.0, 2.0), (20, 32)):
        correction = Correction("accelerate", "auto", speedup)
        yield Row("DCW Accelerate", replace(base, steps=steps, correction=correction))
    if base.model == "flowers-dit":
        config = replace(base, model=base.model + EMBEDDED_SUFFIX, steps=20)
        config = replace(config, correction=Correction("accelerate", "auto"))
        yield Row("DCW Accelerate, embedded guidance", config, is_decoded=False)


def list_baseline_rows(base: RunConfig, scorer: LatentScorer) -> Iterator[Row]:
    from comfy.samplers import SCHEDULER_NAMES

    for steps in (6, 10):
        best = find_best_builtin(replace(base, steps=steps), [base.scheduler], scorer)
        yield Row(f"{BEST_BUILTIN} on the same sigmas", best)
    for steps in (6, 8, 10):
        best = find_best_builtin(replace(base, steps=steps), SCHEDULER_NAMES, scorer)
        yield Row(BEST_BUILTIN, best)
    for threshold in _LAZY_CACHE_THRESHOLDS:
        yield Row("LazyCache", replace(base, steps=20, patch=Patch("LazyCache", (threshold,))))


SECTIONS: dict[str, Callable[[RunConfig, LatentScorer], Iterator[Row]]] = {
    "euler": list_euler_rows,
    "accelerate": list_accelerate_rows,
    "baselines": list_baseline_rows,
    "samplers": list_sampler_rows,
    "embedded": list_embedded_rows,
    "robustness": list_robustness_rows,
}
