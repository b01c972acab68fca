"""An exact denoiser for a Gaussian mixture over image-like latents, with classes to guide by."""

from typing import Any

import comfy.latent_formats
import torch
from torch import Tensor

from .denoisers import create_model_from_denoiser


class Mixture(torch.nn.Module):
    """Unit variance, with a power spectrum proportional to `frequency ** -slope`.

    The components' means account for the fraction `between_variance` of that variance. Label 0 is
    unconditional, and labels 1 to 4 each select a quarter of the components.
    """

    variance: Tensor

    def __init__(
        self,
        component_count: int = 16,
        slope: float = 2.0,
        between_variance: float = 0.4,
        shape: tuple[int, int, int] = (4, 32, 32),
        seed: int = 0,
    ) -> None:
        super().__init__()
        rows, columns = (torch.fft.fftfreq(size) * size for size in shape[1:])
        power = torch.hypot(rows[:, None], columns).clamp(min=1) ** -slope
        power /= power.mean()
        white = torch.randn(component_count, *shape, generator=torch.Generator().manual_seed(seed))
        means = _apply_hartley_transform(white) * (between_variance * power).sqrt()
        # A layer, so that a LoRA can patch it.
        self.means = torch.nn.Embedding.from_pretrained(means.flatten(1))
        self.register_buffer("variance", (1 - between_variance) * power)

    def forward(self, x: Tensor, scale: Tensor, sigma: Tensor, context: Tensor) -> Tensor:
        spectrum, means = _apply_hartley_transform(x), self.means.weight.T
        precision = 1 / (scale**2 * self.variance + sigma**2)
        weighted = (scale * precision).expand_as(spectrum)
        logits = (weighted * spectrum).flatten(1) @ means
        logits -= (weighted * scale).flatten(1) @ means**2 / 2
        logits.masked_fill_(self._get_excluded_components(context), -torch.inf)
        mean = (logits.softmax(1) @ means.T).view_as(spectrum)
        return _apply_hartley_transform(mean + weighted * self.variance * (spectrum - scale * mean))

    def _get_excluded_components(self, context: Tensor) -> Tensor:
        count = self.means.num_embeddings
        component_labels = 1 + torch.arange(count, device=context.device) // max(1, count // 4)
        labels = context.flatten(1)[:, :1].round()
        return (labels > 0) & (labels != component_labels)


def _apply_hartley_transform(x: Tensor) -> Tensor:
    """A real, orthonormal Fourier transform that is its own inverse."""
    spectrum = torch.fft.fft2(x, norm="ortho")
    real: Tensor = spectrum.real - spectrum.imag
    return real


class Unscaled(comfy.latent_formats.LatentFormat):
    """Four channels that are sampled as they are stored."""


def create_mixture_model(flow: bool = False, **options: Any) -> Any:
    """As an eps model over SD's σ range, or as a flow model with FLUX's shift."""
    mixture = Mixture(**options)
    if flow:
        return create_model_from_denoiser(mixture, mixture, "FLOW", Unscaled, shift=3.16)
    return create_model_from_denoiser(mixture, mixture, "EPS", Unscaled)
