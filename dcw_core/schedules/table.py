"""A calibrated schedule: the weights of each step of one run, and what that run was."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

from pydantic import StrictBool
from torch import Tensor

from ..chained_corrector import ChainedCorrector
from ..conditions import Conditions
from ..correction import WeightFunction, Weights
from ..dry_run import MAX_STEPS, Sampler
from ..validation import Finite, Fraction, Name
from .default import DEFAULT
from .schedule import CorrectorFactory, FixedWeightSchedule, Weight

Rows = tuple[tuple[Weight, ...], ...]
WEIGHT_FIELDS = ("lambdas", "mu1", "mu2")


@dataclass(frozen=True, kw_only=True)
class Table(FixedWeightSchedule):
    """Row i of each term is for the step from `times[i]` to `times[i + 1]`, finest band first.

    Attributes:
        times: Flow times, σ / (1 + σ), which are finite on every model.
        lambdas: λ of `Weights`, as [step][band]. `mu1` and `mu2` are its μ₁ and μ₂, or both empty.
        sampler_name: The sampler of the calibrated run. On any other, the nodes use the default.
        is_residual: Whether the weights are added after the default's correction, in its bands.
        gain: The SNR that it gained, in dB: over the default if it `is_residual`, and otherwise
            over no correction. Like the other metadata, it is None or empty if unknown.
    """

    kind = "table"
    times: tuple[Fraction, ...]
    lambdas: Rows
    mu1: Rows = ()
    mu2: Rows = ()
    is_residual: StrictBool = False
    sampler_name: Name
    sampler_options: Name | None = None
    model: Name = ""
    loras: tuple[Name, ...] = ()
    cfg: Finite | None = None
    gain: Finite | None = None

    @classmethod
    def from_residual(
        cls, weights: Tensor, sigmas: Sequence[float], conditions: Conditions, **metadata: Any
    ) -> Self:
        """From a fit's `weights`, as [step, term, band]. `metadata` has the other fields."""
        rows = weights.double().round(decimals=5).add(0.0).transpose(0, 1).tolist()
        return cls(
            levels=weights.shape[2] - 1,
            family=conditions.family,
            times=tuple(round(conditions.get_flow_time(sigma), 9) for sigma in sigmas),
            is_residual=True,
            **dict(zip(WEIGHT_FIELDS, rows, strict=True)),
            **metadata,
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        times = self.times
        if not 2 <= len(times) <= MAX_STEPS + 1 or any(a <= b for a, b in pairwise(times)):
            raise ValueError(f"times must be 2 to {MAX_STEPS + 1} decreasing numbers.")
        for name in WEIGHT_FIELDS:
            count = len(times) - 1 if name == "lambdas" or self.mu1 or self.mu2 else 0
            if [len(row) for row in getattr(self, name)] != [self.levels + 1] * count:
                raise ValueError(f"{name} must be {count} rows of {self.levels + 1} numbers.")
        if times[-1] == 0 and not self.mu1:
            raise ValueError("times can end in 0 only with mu1 and mu2. Remove the last step.")
        if self.is_residual and (self.levels != DEFAULT.levels or not self.mu1):
            raise ValueError(f"is_residual needs mu1, mu2 and {DEFAULT.levels} levels.")

    @property
    def has_history(self) -> bool:
        return bool(self.mu1)

    @property
    def is_closed_loop(self) -> bool:
        return self.is_residual

    @property
    def uses_stored_layout(self) -> bool:
        return not self.is_residual

    def create_corrector_factory(
        self, sigmas: Sequence[float], conditions: Conditions, sampler: Sampler, strength: float
    ) -> CorrectorFactory:
        build_table = super().create_corrector_factory(sigmas, conditions, sampler, strength)
        if not self.is_residual:
            return build_table
        build_default = DEFAULT.create_corrector_factory(sigmas, conditions, sampler, strength)
        return lambda layout: ChainedCorrector(build_default(layout), build_table(layout))

    def describe(self) -> str:
        # Without history the last step, which gets nothing, has no row.
        steps = len(self.lambdas) + (not self.has_history)
        sampler = self.sampler_name + (f" ({self.sampler_options})" if self.sampler_options else "")
        parts = [self.model or self.family, *self.loras, sampler, f"{steps} steps"]
        parts += [] if self.cfg is None else [f"CFG {self.cfg:g}"]
        baseline = "the default" if self.is_residual else "no DCW"
        gain = "" if self.gain is None else f" ({self.gain:+.1f} dB over {baseline})"
        return f"schedule calibrated for {', '.join(filter(None, parts))}{gain}"

    def find_rows(self, sigmas: Sequence[float], conditions: Conditions) -> range | None:
        """The rows of these steps, or None if they are not the calibrated run's, or a part of it.

        History starts empty, so a table that has it serves only a part that starts where it does.
        """
        times = [conditions.get_flow_time(sigma) for sigma in sigmas if sigma or not self.times[-1]]
        for first in range(1 if self.has_history else len(self.times)):
            table_times = self.times[first : first + len(times)]
            # Only the table's last time may be followed by 0.
            skips_to_zero = len(times) < len(sigmas) and first + len(times) < len(self.times)
            if (
                not skips_to_zero
                and len(table_times) == len(times) > 1
                and all(map(_is_same_time, table_times, times))
            ):
                return range(first, first + len(times) - 1)
        return None

    def get_weight_function(
        self, sigmas: Sequence[float], conditions: Conditions, sampler: Sampler
    ) -> WeightFunction:
        rows = self.find_rows(sigmas, conditions)
        if rows is None:
            raise ValueError(f"These sigmas are not those of the {self.describe()}.")
        terms = [getattr(self, name) for name in WEIGHT_FIELDS if getattr(self, name)]
        weights = {
            step: Weights([term[row] for term in terms], conditions.get_denoised_scale(*step))
            for step, row in zip(pairwise(sigmas), rows, strict=False)
        }
        return lambda *step: weights.get(step)


def _is_same_time(time: float, other: float) -> bool:
    """To fp32's rounding, through a scheduler's arithmetic."""
    return math.isclose(time, other, rel_tol=1e-5, abs_tol=1e-8)
