"""Two correctors in sequence, such as the default's and a table that is fitted to its residual."""

import torch
from torch import Tensor

from .correction import Corrector
from .tensors import copy_to_device


class ChainedCorrector(Corrector):
    """Applies `first` and then `second` at each step. `applied_weights` has the terms of both."""

    def __init__(self, first: Corrector, second: Corrector) -> None:
        super().__init__()
        self._first, self._second = first, second

    def begin(self, denoised: Tensor, sigma: float, x: Tensor | None = None) -> None:
        self.sigma = sigma
        self._first.begin(denoised, sigma, x)
        self._second.begin(denoised, sigma, x)

    def end(self, x: Tensor, sigma_next: float, mask: Tensor | None = None) -> Tensor:
        step = self.sigma, sigma_next
        x = self._second.end(self._first.end(x, sigma_next, mask), sigma_next, mask)
        weights = [
            copy_to_device(torch.as_tensor(corrector.applied_weights[step]), x.device)
            for corrector in (self._first, self._second)
            if step in corrector.applied_weights
        ]
        if weights:
            band_count = max(part.shape[1] for part in weights)  # A stream without bands has 1.
            self.applied_weights[step] = torch.cat([w.expand(-1, band_count) for w in weights])
        return x
