"""Bias Probe's results: DCW's gain, and the paper's evidence for the SNR-t bias."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...dcw_core.calibration.score import format_gain

# At one fixed step, the model is given these multiples of the noise that it expects there.
NOISE_FACTORS = (0.5, 0.75, 1.0, 1.5, 2.0)


class MeanSquares(NamedTuple):
    """Of one prediction: of its noise, in total and per band, and of its clean sample."""

    noise: float
    low: float
    high: float
    denoised: float


@dataclass(frozen=True)
class BiasReport:
    """One measurement per step: on `forward`-noised clean samples, and without and with DCW.

    `corrected` is empty if DCW changed nothing. `noise_response` is the noise predicted at the step
    `fixed_step` for each of NOISE_FACTORS, and `value_count` the fewest values behind any mean.
    """

    summary: str
    forward: list[MeanSquares]
    baseline: list[MeanSquares]
    corrected: list[MeanSquares]
    noise_response: list[float]
    fixed_step: int
    value_count: float

    def get_relative_errors(self, steps: list[MeanSquares], quantity: str) -> list[float]:
        """How far the field `quantity` exceeds that of `forward` at each step, as a fraction."""
        pairs = zip(steps, self.forward, strict=True)
        return [getattr(a, quantity) / max(getattr(b, quantity), 1e-12) - 1 for a, b in pairs]

    def format_report(self) -> str:
        # The first step's state is the initial noise, which has no bias.
        bias = max(self.get_relative_errors(self.baseline, "noise")[1:], key=abs)
        # Three standard errors of the ratio of two mean squares of Gaussian noise.
        uncertainty = 6 / math.sqrt(self.value_count)
        return (
            f"{self.summary}\n\nBias without DCW: the model finds up to {abs(bias):.1%} "
            f"{'more' if bias > 0 else 'less'} noise in a step than it should, ± {uncertainty:.1%}."
        ) + " A larger batch measures it more precisely." * (abs(bias) < uncertainty)


def format_advice(baseline_error: float, corrected_error: float) -> str:
    """Each error is a result's distance to the reference solution, relative to that one's norm."""
    if max(baseline_error, corrected_error) < 0.01:
        return "With or without DCW, this is within 1% of the reference solution. Use fewer steps."
    gain = 20 * math.log10(max(baseline_error, 1e-9) / max(corrected_error, 1e-9))
    if gain > 1:
        action = "Keep it on."
    elif gain > -1:
        action = "That is hard to see: try fewer steps, or DCW Auto Calibrate."
    else:
        action = "Lower strength, or use DCW Auto Calibrate."
    return f"With DCW the result is {format_gain(gain)} the reference solution. {action}"
