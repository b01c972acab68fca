"""The base classes of schedules, which create the corrector of each run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Annotated, ClassVar, SupportsFloat

from pydantic import Field
from torch import Tensor

from ..conditions import Conditions
from ..correction import Corrector, FixedWeightCorrector, WeightFunction, Weights
from ..dry_run import EULER, Sampler
from ..layout import LatentLayout, Stream
from ..validation import Finite, Name, validate_fields, validate_value
from ..wavelets.filters import MAX_LEVELS, LevelCount, validate_wavelet

MAX_WEIGHT = 10.0
Weight = Annotated[Finite, Field(ge=-MAX_WEIGHT, le=MAX_WEIGHT)]
# Makes a new corrector for one run on a latent of the given layout.
CorrectorFactory = Callable[[LatentLayout], Corrector]


@dataclass(frozen=True, kw_only=True)
class Schedule(ABC):
    """A source of weights, for `levels` detail bands of `wavelet` and the low band.

    `kind` identifies the class in a stored schedule. `family` is set on a calibrated schedule,
    which no other model family may use.
    """

    kind: ClassVar[str]
    wavelet: str = "haar"
    levels: LevelCount = 1
    family: Name = ""

    def __post_init__(self) -> None:
        validate_fields(self)
        validate_wavelet(self.wavelet)

    def corrector(
        self,
        sigmas: Iterable[SupportsFloat],
        conditions: Conditions,
        *,
        sampler: Sampler = EULER,
        strength: float = 1.0,
        dims: Sequence[int] | None = None,
    ) -> Corrector:
        """Return the corrector of one run. Raise ValueError if the run cannot be corrected.

        Args:
            sigmas: The sampler's σ at the start of each step, and at the end of the last.
            conditions: The model's parametrisation and noise range.
            sampler: The loop that will call the corrector. It may be dry-run first.
            strength: Multiplies the whole correction.
            dims: The one or two axes along which the latent has bands. By default the last two.
        """
        self.validate_model(conditions)
        values = [validate_value("sigmas", float(sigma), Finite) for sigma in sigmas]
        conditions.validate_sigmas(values)
        strength = validate_value("strength", strength, Finite)
        factory = self.create_corrector_factory(values, conditions, sampler, strength)
        layout = LatentLayout([Stream(None if dims is None else tuple(dims))])
        return _ValidatingCorrector(factory(layout), values)

    def validate_model(self, conditions: Conditions, max_levels: int = MAX_LEVELS) -> None:
        """Raise if this schedule does not suit the model, or a latent with `max_levels` levels."""
        if self.family and self.family != conditions.family:
            raise ValueError(
                f"schedule was calibrated for the model family '{self.family}', and this model "
                f"is '{conditions.family}'. Calibrate again, or disconnect schedule."
            )

    @property
    def is_closed_loop(self) -> bool:
        """Whether its weights depend on the model's predictions, and so exist only in a run."""
        return True

    @property
    def uses_stored_layout(self) -> bool:
        """Whether its weights are for a latent's last axes as stored, even if it is packed."""
        return False

    @abstractmethod
    def describe(self) -> str:
        """Return a noun phrase without its article, such as "default schedule"."""

    @abstractmethod
    def create_corrector_factory(
        self, sigmas: Sequence[float], conditions: Conditions, sampler: Sampler, strength: float
    ) -> CorrectorFactory:
        """Do any dry run, and raise RehearsalError if the sampler or `sigmas` fail it."""


@dataclass(frozen=True, kw_only=True)
class FixedWeightSchedule(Schedule):
    """A schedule that knows all its weights before the run starts."""

    @property
    def is_closed_loop(self) -> bool:
        return False

    @property
    def uses_stored_layout(self) -> bool:
        return True

    @property
    def has_history(self) -> bool:
        """Whether it weights the prediction's changes too, and not only the paper's term."""
        return False

    @abstractmethod
    def get_weight_function(
        self, sigmas: Sequence[float], conditions: Conditions, sampler: Sampler
    ) -> WeightFunction:
        """Return the map from a step's σ and σ' to its `Weights` at strength 1, or to None."""

    def create_corrector_factory(
        self, sigmas: Sequence[float], conditions: Conditions, sampler: Sampler, strength: float
    ) -> CorrectorFactory:
        unscaled = self.get_weight_function(sigmas, conditions, sampler)

        def get_weights(sigma: float, sigma_next: float) -> Weights | None:
            weights = unscaled(sigma, sigma_next)
            if weights is None or not (strength and any(map(any, weights.terms))):
                return None
            return weights._replace(terms=[[strength * w for w in row] for row in weights.terms])

        def create_corrector(layout: LatentLayout) -> Corrector:
            add_bands = partial(layout.add_bands, wavelet=self.wavelet, overwrite=True)
            return FixedWeightCorrector(get_weights, add_bands, sigmas, self.has_history)

        return create_corrector


class _ValidatingCorrector(Corrector):
    """For a caller's own loop: checks each step against `sigmas`, and supplies a missing `x`."""

    def __init__(self, corrector: Corrector, sigmas: Sequence[float]) -> None:
        super().__init__()
        self._corrector, self._steps = corrector, set(pairwise(sigmas))
        self.applied_weights = corrector.applied_weights
        self._has_explicit_input = False
        self._last_result: Tensor | None = None

    def begin(self, denoised: Tensor, sigma: float, x: Tensor | None = None) -> None:
        self.sigma, self._has_explicit_input = float(sigma), x is not None
        self._corrector.begin(denoised, self.sigma, self._last_result if x is None else x)
        self._last_result = None

    def end(self, x: Tensor, sigma_next: float, mask: Tensor | None = None) -> Tensor:
        if (self.sigma, float(sigma_next)) not in self._steps:
            raise ValueError(f"The step from {self.sigma} to {sigma_next} is not among the sigmas.")
        corrected = self._corrector.end(x, float(sigma_next), mask)
        self._last_result = None if self._has_explicit_input else corrected.clone()
        return corrected
