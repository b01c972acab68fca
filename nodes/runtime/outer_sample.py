"""The base of the nodes that take over a whole sampling call, from an OUTER_SAMPLE wrapper."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ..hook import Run, get_handler
from .context import SamplingContext
from .handler import OVERRIDDEN_MESSAGE, CorrectionHandler

# A guider's conditioning: the entries of "positive", "negative" and any others.
Conds = dict[str, list[dict[str, Any]]]
_POSITIONAL_NAMES = ("denoise_mask", "callback", "disable_pbar", "seed")


@dataclass(frozen=True)
class OuterSampleCall:
    """An intercepted call. `args` and `kwargs` are its arguments after the sampler and sigmas."""

    executor: Any
    noise: Tensor
    latent: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def guider(self) -> Any:
        return self.executor.class_obj

    @property
    def options(self) -> dict[str, Any]:
        return dict(zip(_POSITIONAL_NAMES, self.args, strict=False)) | self.kwargs

    @property
    def shapes(self) -> list[torch.Size]:
        return self.kwargs.get("latent_shapes") or [self.latent.shape]

    def execute(self, sampler: Any, sigmas: Tensor) -> Any:
        return self.executor(self.noise, self.latent, sampler, sigmas, *self.args, **self.kwargs)

    def execute_trial(self, sampler: Any, sigmas: Tensor, conds: Conds, **overrides: Any) -> Any:
        """Sample with `conds` and without previews, so that `execute` can still follow."""
        options = self.options | overrides | {"callback": None, "disable_pbar": True}
        args = [options.pop(name) for name in _POSITIONAL_NAMES[: len(self.args)]]
        args += self.args[len(args) :]
        guider, original_conds = self.guider, self.guider.conds
        # A run turns the guider's conditioning into the model's, in place.
        guider.conds = {name: [cond.copy() for cond in entries] for name, entries in conds.items()}
        try:
            return self.executor(self.noise, self.latent, sampler, sigmas, *args, **options)
        finally:
            guider.conds = original_conds


@dataclass(frozen=True)
class OuterSampleHandler(CorrectionHandler, ABC):
    def patch_model(self, model: Any, *, is_required: bool = False) -> Any:
        """Return a clone of `model` on which every sampling call goes to `handle_call`."""
        patched = super().patch_model(model, is_required=is_required)
        key = f"dcw-{type(self).__name__}"
        others = patched.wrappers[WrappersMP.OUTER_SAMPLE]
        others.pop(key, None)
        # Outermost, so that every other wrapper sees new sigmas, and each trial as a whole run.
        wrappers = [self._intercept_call] if self.strength else []
        patched.wrappers[WrappersMP.OUTER_SAMPLE] = {key: wrappers, **others}
        return patched

    @abstractmethod
    def handle_call(self, call: OuterSampleCall, context: SamplingContext, sigmas: Tensor) -> Any:
        """Return the result of `call`, which it executes on a sampler with its own handler."""

    def __call__(self, run: Run) -> Tensor:
        return run.sample(None).x

    def _intercept_call(
        self, executor: Any, noise: Any, latent: Any, sampler: Any, sigmas: Tensor, *args: Any,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        call = OuterSampleCall(executor, noise, latent, args, kwargs)
        if get_handler(call.guider.model_patcher, sampler) is not self:
            self.status.report(OVERRIDDEN_MESSAGE)
        elif not hasattr(sampler, "sampler_function"):
            self.status.report("Skipped: this sampler does not expose its steps.")
        else:
            context = SamplingContext.from_run(call.guider, sampler, sigmas, noise)
            return self.handle_call(call, context, sigmas)
        return call.execute(sampler, sigmas)
