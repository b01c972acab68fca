"""Gaussian mixtures whose exact denoiser is known. Each image of a batch has a model of its own."""

import math
import random

import torch
from torch import Tensor

from .randomness import broadcast_per_image, draw_flags, draw_log_uniform, draw_uniform

SHAPE = (4, 16, 16)
_COMPONENT_COUNT = 4
_CLASS_COUNT = 4
# The classes of the prompt, of the prompt before a switch, and of a negative prompt.
_PROMPT_CLASSES = torch.tensor([[1, 1, 0, 0], [0, 1, 1, 0], [0, 0, 1, 1]]).log()


class MixtureModel:
    """Groups of Haar or cosine coefficients each come from one of four components.

    Small groups make local decisions at every scale, as a network does on real images. The image's
    class sets the components' probabilities in all groups, so an early decision on the layout
    changes the detail too. A prompt selects half of the classes.
    """

    def __init__(self, batch_size: int) -> None:
        channel_count, size, _ = SHAPE
        self.basis, frequencies = random.choice((_build_haar_basis, _build_cosine_basis))(size)
        self.group_size = random.choice((1, 1, 4, 4, 16, 64, size * size))
        group_count = size * size // self.group_size
        frequency = torch.hypot(frequencies[:, None], frequencies).flatten().clamp(min=1)

        def draw(low: float, high: float) -> Tensor:
            return broadcast_per_image(draw_uniform(batch_size, low, high))

        # All of these are [batch, component, channel, coefficient].
        channel_scales = (draw(0, 1) ** 2 * 3 * torch.randn(batch_size, 1, channel_count, 1)).exp()
        slopes = draw(0.3, 3.4) + 0.3 * torch.randn(batch_size, 1, channel_count, 1)
        power = channel_scales * frequency**-slopes
        power *= broadcast_per_image(draw_log_uniform(batch_size, 0.15, 3)) / power.mean(
            (2, 3), True
        )
        # In a large latent the lowest frequencies are far stronger than in a 16×16 one.
        size_factor = draw_log_uniform(batch_size, 1, 40).where(draw_flags(batch_size, 0.5), 1)
        power *= 1 + (broadcast_per_image(size_factor) - 1) * frequency ** -draw(1, 3)
        mean_share = draw(0.03, 0.9) * frequency ** -draw(0, 1)
        self.means = torch.randn(batch_size, _COMPONENT_COUNT, channel_count, size * size)
        self.means *= (mean_share * power).sqrt()
        # Unequal variances give the heavy tails of a real image's fine bands.
        spread = draw(0, 1) ** 2 * 3 / self.group_size**0.5
        variance_scales = spread * torch.randn(batch_size, _COMPONENT_COUNT, 1, size * size)
        self.variances = (1 - mean_share) * power * variance_scales.softmax(1) * _COMPONENT_COUNT

        group_frequency = frequency.view(group_count, -1).amin(1)
        strength = draw(0.3, 2.5) * self.group_size**0.3 * group_frequency ** -draw(0.3, 1.5)
        class_logits = torch.randn(batch_size, _CLASS_COUNT, _COMPONENT_COUNT, group_count)
        self.class_priors = (strength * class_logits).softmax(2) + 1e-6
        # Guidance against all classes fades as the class is decided. Against others it persists.
        has_negative_prompt = draw_flags(batch_size, 0.5)[:, None]
        self.negative_classes = _PROMPT_CLASSES[2].where(has_negative_prompt, 0)

        self.power, self.flaws = power[:, 0], NetworkFlaws(power[:, 0])

    def __call__(self, x: Tensor, angle: Tensor, switched: Tensor) -> tuple[Tensor, Tensor]:
        """Return the conditional and the unconditional prediction. See `guidance.Model`."""
        cosine, sine = broadcast_per_image(angle.cos()), broadcast_per_image(angle.sin())
        coefficients = (self.basis @ x @ self.basis.T).flatten(2)
        residual = torch.addcmul(coefficients[:, None], cosine, self.means, value=-1)
        variance = torch.addcmul(sine**2, cosine**2, self.variances)
        whitened = residual / variance
        distances = residual * whitened
        responsibilities = (self._sum_groups(distances + variance.log()) / -2).softmax(1)
        estimates = torch.addcmul(self.means, cosine * self.variances, whitened)
        estimates = estimates.unflatten(3, (-1, self.group_size))
        joint = self.class_priors * responsibilities[:, None]
        evidence = joint.sum(2, keepdim=True)
        posteriors, class_logits = (joint / evidence).flatten(2), evidence.log().sum((2, 3))

        # How much more noise the state holds than its angle says, where noise dominates.
        noise_share = (sine**2 / (sine**2 + cosine**2 * self.power[:, None])).detach()
        distance = (responsibilities * self._sum_groups(distances * noise_share)).sum((1, 2))
        excess_noise = distance / noise_share.sum((1, 2, 3)) - 1
        error = self.flaws.get_error(angle, excess_noise, coefficients * noise_share[:, 0])

        def predict(prompt_classes: Tensor, error: Tensor) -> Tensor:
            posterior = (class_logits + prompt_classes).softmax(1)[:, None] @ posteriors
            weights = posterior.view_as(responsibilities)[:, :, None, :, None]
            mean = (weights * estimates).sum(1).flatten(2)
            return torch.matmul(self.basis.T @ (mean + error).view_as(x), self.basis)

        conditional = predict(_PROMPT_CLASSES[switched.long()], error)
        return conditional, predict(self.negative_classes, 0.9 * error)

    def _sum_groups(self, values: Tensor) -> Tensor:
        """[batch, component, channel, coefficient] to [batch, component, group]."""
        return torch.unflatten(values.sum(2), 2, (-1, self.group_size)).sum(3)


class NetworkFlaws:
    """The errors that a trained network has and an exact denoiser lacks."""

    def __init__(self, power: Tensor) -> None:
        """`power` is each coefficient's variance, as [batch, channel, coefficient]."""
        size = len(power)
        self.error_size = draw_flags(size, 0.75) * draw_log_uniform(size, 0.002, 0.03)
        # The error of a noise prediction grows with σ without limit, unlike a velocity's.
        self.signal_floor = draw_log_uniform(size, 0.004, 1).maximum(self.error_size)
        colour = (power / (power + 1)) ** draw_uniform(size, 0, 0.5).view(-1, 1, 1)
        self.patterns = torch.randn(2, *power.shape) * colour
        self.rotation_rate = draw_log_uniform(size, 0.1, 2)
        self.leak = draw_flags(size, 0.75) * draw_uniform(size, 0, 0.8)

    def get_error(self, angle: Tensor, excess_noise: Tensor, noise: Tensor) -> Tensor:
        """A smooth drift, and the share of any `excess_noise` that is mistaken for texture."""
        noise_level = angle.sin() / (angle.cos() + self.signal_floor)
        phase = self.rotation_rate * (noise_level + 0.1).log()
        weights = torch.stack([phase.cos(), phase.sin()]) * self.error_size * noise_level
        leak = self.leak * excess_noise.clamp(0, 1).square()
        return (weights[..., None, None] * self.patterns).sum(0) + leak.view(-1, 1, 1) * noise


def _build_haar_basis(size: int) -> tuple[Tensor, Tensor]:
    """Orthonormal rows, and each row's frequency in cycles per image."""
    basis, frequencies = torch.ones(1, 1), [0.0]
    while (count := len(basis)) < size:
        details = torch.kron(torch.eye(count), torch.tensor([[1.0, -1.0]]))
        basis = torch.cat([basis.repeat_interleave(2, 1), details]) / math.sqrt(2)
        frequencies += [0.8 * count] * count
    return basis, torch.tensor(frequencies)


def _build_cosine_basis(size: int) -> tuple[Tensor, Tensor]:
    index = torch.arange(size)
    basis = torch.cos(math.pi * index[:, None] * (index + 0.5) / size)
    return basis / basis.norm(dim=1, keepdim=True), index / 2
