"""Classifier-free guidance, with the kinds of patch that the controller is trained on."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from .randomness import broadcast_per_image, draw_flags, draw_log_uniform, draw_uniform

# (state [batch, channels, height, width], angle [batch]) to the guided prediction.
Denoise = Callable[[Tensor, Tensor], Tensor]
# (state, angle, switched [batch]) to the conditional and the unconditional prediction. Where
# `switched` is true, the prompt is another one.
Model = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Guidance:
    """Every field is [batch]. Guidance acts between `start_angle` and `end_angle`."""

    scale: Tensor
    momentum: Tensor
    max_norm: Tensor
    rescale: Tensor
    start_angle: Tensor
    end_angle: Tensor
    switch_angle: Tensor

    def build_denoiser(self, model: Model) -> Denoise:
        """The result holds the momentum of one run."""
        average: Tensor | float = 0.0

        def denoise(x: Tensor, angle: Tensor) -> Tensor:
            nonlocal average
            conditional, unconditional = model(x, angle, angle > self.switch_angle)
            average = direction = (
                conditional - unconditional + broadcast_per_image(self.momentum) * average
            )
            limit = (broadcast_per_image(self.max_norm) / _get_rms(direction)).clamp(max=1)
            active = (angle <= self.start_angle) & (angle > self.end_angle)
            guided = (
                conditional + broadcast_per_image(active * (self.scale - 1)) * limit * direction
            )
            ratio = _get_rms(conditional) / _get_rms(guided)
            return guided * (1 + broadcast_per_image(self.rescale) * (ratio - 1))

        return denoise


def draw_guidance(first_angles: Tensor, patch_probability: float) -> Guidance:
    """Draw each patch with `patch_probability`, for runs that start at `first_angles` [batch]."""
    size = len(first_angles)

    def draw_patch(values: Tensor, neutral: float) -> Tensor:
        return values.where(draw_flags(size, patch_probability), neutral)

    def draw_angle(neutral: float) -> Tensor:
        return draw_patch(first_angles * draw_uniform(size, 0.3, 0.99), neutral)

    usual_scale = draw_uniform(size, 2.5, 8)
    scale = usual_scale.where(draw_flags(size, 0.6), draw_log_uniform(size, 1, 15))
    # An oscillation is the hardest to tell from a trend, so it is drawn twice as often.
    momentum = draw_uniform(size, -0.9, 0).where(draw_flags(size, 2 * patch_probability), 0)
    is_limited = draw_flags(size, patch_probability / 2) | draw_flags(size, 0.5) & (momentum != 0)
    return Guidance(
        scale=scale.where(draw_flags(size, 0.85), 1),
        momentum=momentum,
        max_norm=draw_log_uniform(size, 0.03, 0.5).where(is_limited, 1e3),
        rescale=draw_patch(draw_uniform(size, 0.3, 1), 0),
        start_angle=draw_angle(2),
        end_angle=draw_angle(-1),
        switch_angle=draw_angle(2),
    )


def _get_rms(x: Tensor) -> Tensor:
    return (x.square().mean((1, 2, 3), keepdim=True) + 1e-12).sqrt()
