"""The σ at which each step ends, without a device synchronisation where that can be avoided."""

import math
from itertools import pairwise
from typing import Any

from torch import Tensor


class SigmaTracker:
    """Indexes the run's `sigmas` while `is_on_schedule`, and then uses the σ that is reported."""

    def __init__(self, sigmas: Tensor) -> None:
        self._tensor, self.sigmas = sigmas, list[float](sigmas.float().tolist())
        # Where the sigmas are not monotonic, restart samplers inject noise and take no step.
        self.is_on_schedule = len({a < b for a, b in pairwise(self.sigmas)}) < 2

    def get_sigma(self, step_count: int, reported_sigma: Any = None) -> float:
        """The σ after `step_count` steps. `reported_sigma` is the sampler's value, if any."""
        if (self.is_on_schedule and step_count < len(self.sigmas)) or reported_sigma is None:
            return self.sigmas[min(step_count, len(self.sigmas) - 1)]
        is_tensor = isinstance(reported_sigma, Tensor)
        sigma = float(reported_sigma.max() if is_tensor else reported_sigma)
        nearest = min(self.sigmas, key=lambda scheduled: abs(scheduled - sigma))
        return nearest if math.isclose(nearest, sigma, rel_tol=1e-5) else sigma

    def update_schedule_match(self, step_count: int, reported_sigma: Any) -> None:
        """Clear `is_on_schedule` if a scalar `reported_sigma` is not the σ after `step_count`."""
        if isinstance(reported_sigma, Tensor):
            # Most samplers report a view of the run's own entry, whose address needs no read.
            is_view = reported_sigma.data_ptr() == self._tensor[step_count:].data_ptr()
            if is_view or reported_sigma.numel() != 1:
                return
        elif not isinstance(reported_sigma, float):
            return
        expected = self.get_sigma(step_count)
        self.is_on_schedule &= math.isclose(float(reported_sigma), expected, rel_tol=1e-3)
