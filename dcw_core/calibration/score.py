"""How far a run's result is from the reference solution."""

import math
from typing import NamedTuple, Self

from torch import Tensor

# Squared error alone prefers a blurred result wherever detail cannot be predicted.
_RMS_RATIO_WEIGHT = 3.0


class Score(NamedTuple):
    """Sums of squares as [band, image]: of the residual, the result and the reference solution."""

    residual: Tensor
    result: Tensor
    target: Tensor

    @classmethod
    def from_bands(cls, result: Tensor, target: Tensor) -> Self:
        """From `result` and `target`, as [band, image, value]."""
        return cls(*(x.square().sum(2) + 1e-20 for x in (result - target, result, target)))

    @property
    def snr(self) -> float:
        """The mean of each image's SNR to the reference solution, in dB."""
        return float(10 * (self.target.sum(0) / self.residual.sum(0)).log10().mean())

    @property
    def loss(self) -> float:
        """The mean log error, with a penalty on each band's RMS ratio. Every band counts alike."""
        log_rms_ratio = (self.result / self.target).log() / 2
        errors = self.residual / self.target + (_RMS_RATIO_WEIGHT * log_rms_ratio).square()
        return float(errors.mean(0).log().mean().nan_to_num(math.inf, math.inf))


def format_gain(gain_db: float) -> str:
    """Return the change in distance as a fragment: "12% closer to" or "12% further from"."""
    fraction = 1 - 10 ** (-max(gain_db, -100) / 20)
    if fraction < 0:
        return f"{-fraction:.0%} further from"
    return f"{min(fraction, 0.99):.0%} closer to"
