"""Summarises the sweep's outcomes, by model, by kind of sampler and by patch."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence

from .run_config import RunConfig
from .sweep_runs import TOLERANCE_DB, Outcome
from .tables import print_header, print_row

# Above this SNR a loss is not visible.
_INVISIBLE_SNR = 40.0
# An accelerated run above this SNR passes, whatever the full run's SNR.
_SUFFICIENT_SNR = 27.0
# A loss is severe if the run is below this SNR, and also this far below its baseline.
_SEVERE_LOSS_SNR, _SEVERE_LOSS_DB = 20.0, 6.0


def is_worse(outcome: Outcome) -> bool:
    return outcome.gain < -TOLERANCE_DB


def fails_acceleration(outcome: Outcome) -> bool:
    return is_worse(outcome) and outcome.snr <= _SUFFICIENT_SNR


def is_severe_loss(outcome: Outcome) -> bool:
    return outcome.gain < -_SEVERE_LOSS_DB and outcome.snr < _SEVERE_LOSS_SNR


def print_apply_report(outcomes: Sequence[Outcome], max_listed: int) -> None:
    titles = "Runs", "Corrected", "Median gain, all", "Median gain, corrected"
    print_header("DCW Apply", *titles, "Worse", "Worse, under 40 dB", "Severe loss")
    for name, group in _group_outcomes(outcomes):
        changed = [outcome for outcome in group if outcome.is_changed]
        worse = list(filter(is_worse, group))
        print_row(
            name,
            len(group),
            f"{len(changed) / len(group):.0%}",
            _format_median_gain(group),
            _format_median_gain(changed),
            len(worse),
            sum(outcome.snr < _INVISIBLE_SNR for outcome in worse),
            sum(map(is_severe_loss, group)),
        )
    _print_worst(list(filter(is_worse, outcomes)), max_listed)


def print_accelerate_report(outcomes: Sequence[Outcome], max_listed: int) -> None:
    titles = "Runs", "Accelerated", "Median speedup, accelerated", "Median gain, accelerated"
    print_header("DCW Accelerate", *titles, "Pass", "Fail", "Severe loss")
    for name, group in _group_outcomes(outcomes):
        accelerated = [outcome for outcome in group if outcome.call_ratio < 1]
        speedups = [1 / outcome.call_ratio for outcome in accelerated]
        failure_count = sum(map(fails_acceleration, group))
        print_row(
            name,
            len(group),
            f"{len(accelerated) / len(group):.0%}",
            f"{statistics.median(speedups):.1f}" if speedups else "",
            _format_median_gain(accelerated),
            f"{1 - failure_count / len(group):.1%}",
            failure_count,
            sum(map(is_severe_loss, group)),
        )
    _print_worst(list(filter(fails_acceleration, outcomes)), max_listed)


def _classify_sampler(config: RunConfig) -> str:
    if config.is_stochastic:
        return "stochastic"
    return "euler, ddim" if config.sampler in ("euler", "ddim") else "other deterministic"


def _group_outcomes(outcomes: Sequence[Outcome]) -> Iterator[tuple[str, Sequence[Outcome]]]:
    yield "all", outcomes
    classifiers: dict[str, Callable[[RunConfig], str]] = {
        "model": lambda config: config.model,
        "sampler": _classify_sampler,
        "patch": lambda config: config.patch.name,
    }
    for title, classify in classifiers.items():
        for name in sorted({classify(outcome.config) for outcome in outcomes}):
            group = [outcome for outcome in outcomes if classify(outcome.config) == name]
            yield f"{title}: {name}", group


def _format_median_gain(outcomes: Sequence[Outcome]) -> str:
    return f"{statistics.median(outcome.gain for outcome in outcomes):+.1f}" if outcomes else ""


def _print_worst(failures: Sequence[Outcome], max_listed: int) -> None:
    if not failures:
        return
    print_header("Worst runs", "Seed", "Baseline SNR", "With DCW", "Median image's gain")
    for outcome in sorted(failures, key=lambda outcome: outcome.gain)[:max_listed]:
        result = f"{outcome.snr:.1f}" if math.isfinite(outcome.snr) else outcome.status
        config, median_gain = outcome.config, f"{outcome.median_gain:+.1f}"
        print_row(config, config.seed, f"{outcome.baseline_snr:.1f}", result, median_gain)
