"""The default schedule, whose weights come from the controller."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from ..conditions import Conditions
from ..controller.corrector import LearnedEulerCorrector
from ..controller.network import LEVEL_COUNT
from ..correction import Corrector
from ..dry_run import RehearsalError, Sampler, profile_sampler
from ..wavelets.filters import LevelCount
from .schedule import CorrectorFactory, Schedule


@dataclass(frozen=True, kw_only=True)
class ClosedLoop(Schedule):
    """It always works in Haar bands, whatever `wavelet` and `levels` are."""

    kind = "default"
    levels: LevelCount = LEVEL_COUNT

    def describe(self) -> str:
        return "default schedule"

    def create_corrector_factory(
        self, sigmas: Sequence[float], conditions: Conditions, sampler: Sampler, strength: float
    ) -> CorrectorFactory:
        if not strength:
            return lambda _: Corrector()
        profile = profile_sampler(sampler, sigmas, conditions)
        if profile.unsupported_reason:
            raise RehearsalError(profile.unsupported_reason)
        return partial(LearnedEulerCorrector, sigmas, conditions, profile, strength)


DEFAULT = ClosedLoop()
