"""The few values of a latent that a calibration keeps, so that its memory does not grow."""

import torch
from torch import Tensor

from ...dcw_core import DEFAULT
from ..hook import Run
from ..runtime.latent_layout import get_latent_layout

# A smaller batch is subsampled as if it had this many values.
_MIN_LATENT_SIZE = 81920
_MIN_VALUE_COUNT, _MAX_VALUE_COUNT = 256, 65536


class LatentSubsample:
    """Random positions inside the mask, the same in each image: about `fraction` of the latent."""

    def __init__(self, run: Run, fraction: float) -> None:
        self.layout = get_latent_layout(run.guider.model_patcher, run.shapes)
        batch_size = len(run.x)
        positions = torch.arange(run.x.shape[1:].numel(), dtype=torch.int32)
        if run.mask is not None:
            mask = run.mask.expand_as(run.x).mean(0).flatten().cpu()
            positions = positions[mask > mask.max() / 2]
        if batch_size * len(positions) < _MIN_VALUE_COUNT:
            raise ValueError("the latent, or its mask, is too small to calibrate on")
        count = min(round(fraction * max(run.x.numel(), _MIN_LATENT_SIZE)), _MAX_VALUE_COUNT)
        generator = torch.Generator().manual_seed(0)
        order = torch.randperm(len(positions), generator=generator, dtype=torch.int32)
        self._positions = positions[order[: count // batch_size + 1]].to(run.x.device)

    def subsample_bands(self, x: Tensor) -> Tensor:
        """Return the values of each band of the state `x`, as [band, image, value] on the CPU."""
        # Unlike a loop's variable, `map` releases each band before it computes the next.
        bands = self.layout.split_bands(x, DEFAULT.levels)
        return torch.stack(list(map(self._select_values, bands))).cpu()

    def _select_values(self, band: Tensor) -> Tensor:
        return band.flatten(1)[:, self._positions]
