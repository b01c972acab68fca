"""DCW (Differential Correction in the Wavelet domain), on tensors. Nothing here imports ComfyUI.

"The paper" and its equation numbers are those of Yu et al., arXiv:2604.16044. Its SNR-t bias is
the mismatch between a sampled state's signal-to-noise ratio and the timestep that the model gets.
"""

from . import storage
from .conditions import Conditions
from .correction import Corrector, Weights, correct, split_bands
from .dry_run import RehearsalError, Sampler
from .schedules.default import DEFAULT
from .schedules.schedule import Schedule
from .schedules.strategies import Constant, Piecewise, Variance
from .schedules.table import Table

__all__ = [
    "DEFAULT",
    "Conditions",
    "Constant",
    "Corrector",
    "Piecewise",
    "RehearsalError",
    "Sampler",
    "Schedule",
    "Table",
    "Variance",
    "Weights",
    "correct",
    "split_bands",
    "storage",
]
