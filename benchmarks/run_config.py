"""One sampling run, as primitive values that serve as its cache key."""

import re
from dataclasses import dataclass, replace
from typing import Literal

EMBEDDED_SUFFIX = "-embedded"


@dataclass(frozen=True)
class Patch:
    """A guidance patch from `patches.PATCHES`, with its parameters."""

    name: str = "none"
    values: tuple[float, ...] = ()

    def __str__(self) -> str:
        return " ".join([self.name, *(f"{value:g}" for value in self.values)])


@dataclass(frozen=True)
class Correction:
    """DCWApply with the default or the `adaptive` Variance schedule, or DCWAccelerate."""

    kind: Literal["default", "adaptive", "accelerate"] = "default"
    model_kind: str = "ordinary"
    speedup: float = 2.0


@dataclass(frozen=True)
class RunConfig:
    """With fewer images and the same seed, a deterministic run gives a prefix of the batch.

    Attributes:
        model: A name that `models.load_model` accepts.
        guidance: The CFG scale or, for a model with embedded guidance, that guidance.
    """

    model: str
    guidance: float
    seed: int
    image_count: int
    sampler: str = "euler"
    scheduler: str = "simple"
    steps: int = 10
    denoise: float = 1.0
    patch: Patch = Patch()
    correction: Correction | None = None

    @property
    def is_stochastic(self) -> bool:
        return bool(re.search("ancestral|sde|ddpm|seeds|sa_solver|lcm", self.sampler))

    @property
    def baseline(self) -> "RunConfig":
        """The run without DCW. Embedded guidance computes the same function as CFG."""
        return replace(self, model=self.model.removesuffix(EMBEDDED_SUFFIX), correction=None)

    def __str__(self) -> str:
        parts = [self.model, self.sampler, self.scheduler, f"{self.steps} steps"]
        parts.append(f"CFG {self.guidance:g}")
        if self.denoise < 1:
            parts.append(f"denoise {self.denoise:g}")
        if self.patch.name != "none":
            parts.append(str(self.patch))
        return ", ".join(parts)
