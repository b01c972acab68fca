"""Which wavelets exist, and their filter taps. Only Haar works without PyWavelets."""

from functools import cache
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

MAX_LEVELS = 4
LevelCount = Annotated[int, Field(strict=True, ge=1, le=MAX_LEVELS)]

# Spelled out so that node menus, and the workflows saved from them, do not depend on what is
# installed. This is every discrete PyWavelets wavelet but `dmey`, which only approximates.
_BIORTHOGONAL = "1.1 1.3 1.5 2.2 2.4 2.6 2.8 3.1 3.3 3.5 3.7 3.9 4.4 5.5 6.8"
WAVELETS = (
    "haar",
    *(f"db{order}" for order in range(1, 39)),
    *(f"sym{order}" for order in range(2, 21)),
    *(f"coif{order}" for order in range(1, 18)),
    *(family + order for family in ("bior", "rbio") for order in _BIORTHOGONAL.split()),
)
HAAR_NAMES = ("haar", "db1", "bior1.1", "rbio1.1")


def validate_wavelet(wavelet: str) -> None:
    """Raise unless `wavelet` can be used on this installation."""
    if wavelet not in WAVELETS:
        raise ValueError(
            f"wavelet {wavelet!r} is not one that reconstructs exactly. "
            "Use haar, or one of the db, sym, coif, bior and rbio families, such as db4."
        )
    if wavelet not in HAAR_NAMES:
        get_low_pass_taps(wavelet)


@cache
def get_low_pass_taps(wavelet: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The analysis and the synthesis low-pass filter."""
    try:
        import pywt
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"wavelet {wavelet!r} needs PyWavelets. Install the package's requirements.txt, "
            "or choose haar."
        ) from error
    filters = pywt.Wavelet(wavelet)
    return np.array(filters.dec_lo), np.array(filters.rec_lo)
