"""One call of a sampler function, which a handler may make any number of times."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...dcw_core.correction import AppliedWeights, Corrector
from .hook_context import HookContext, Shapes
from .loop import LoopInterceptor
from .step_tracker import StepTracker


@dataclass(frozen=True)
class RunResult:
    """The final state `x`, and what the corrector did, if there was one.

    Attributes:
        max_relative_change: The largest correction's norm over its state's. NaN if a state was.
        last_prediction: That of the sampler's last callback, which becomes `denoised_output`.
    """

    x: Tensor
    was_overridden: bool
    step_count: int = 0
    corrected_step_count: int = 0
    max_relative_change: float = 0.0
    applied_weights: AppliedWeights = field(default_factory=dict)
    last_prediction: Tensor | None = None


@dataclass(frozen=True)
class Run:
    """The arguments of `sampler.sampler_function`. `shapes` are those of the latents in `x`.

    The run of a model patch `is_overridable` by a wrapped sampler.
    """

    sampler: Any
    model: Any
    x: Tensor
    sigmas: Tensor
    kwargs: dict[str, Any]
    shapes: Shapes
    is_overridable: bool = False

    @property
    def guider(self) -> Any:
        return self.model.inner_model

    @property
    def extra_args(self) -> dict[str, Any]:
        return self.kwargs.get("extra_args") or {}

    @property
    def mask(self) -> Tensor | None:
        return self.extra_args.get("denoise_mask")

    def get_step_mask(self, sigma: float) -> Tensor | None:
        """The inpainting mask as ComfyUI applies it at `sigma`, Differential Diffusion included."""
        mask = self.mask
        mask_function = self.extra_args.get("model_options", {}).get("denoise_mask_function")
        if mask is not None and mask_function is not None:
            options = {"model": self.guider, "sigmas": self.model.sigmas}
            mask = mask_function(self.x.new_full([len(self.x)], sigma), mask, extra_options=options)
        return mask

    def sample(self, corrector: Corrector | None, *, is_dry_run: bool = False) -> RunResult:
        """Call the sampler function, and apply `corrector` within the mask at every step.

        A dry run disables nested hooks, and leaves `x` and `sigmas` unmodified.
        """
        # Some samplers update their state in place, and uni_pc overwrites its last σ.
        x, sigmas = (self.x.clone(), self.sigmas.clone()) if is_dry_run else (self.x, self.sigmas)
        with HookContext(self.shapes, self.is_overridable and not is_dry_run).activate() as context:
            if corrector is None or x.numel() == 0:
                x = self.sampler.sampler_function(self.model, x, sigmas, **self.kwargs)
                return RunResult(x, context.was_overridden)
            tracker = StepTracker(self.sampler, sigmas, corrector, self.get_step_mask)
            interceptor = LoopInterceptor(tracker, context, self.model, self.x)
            return RunResult(
                interceptor.sample(x, sigmas, self.kwargs),
                context.was_overridden,
                tracker.step_count,
                tracker.corrected_step_count,
                tracker.get_max_relative_change(),
                corrector.applied_weights,
                interceptor.last_prediction,
            )
