"""A run's model as a denoiser for any σ, even if its guider expects only the run's sigmas.

Scheduled-CFG guiders look σ up in a list of their own, or index a list of scales by the run's
sigmas. Such a guider is passed the σ at which the enclosing step starts, so it applies that step's
guidance, and the real σ is restored between it and the model.
"""

import copy
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from comfy.model_patcher import create_model_options_clone
from comfy.patcher_extension import WrappersMP, add_wrapper
from torch import Tensor

from ...dcw_core.dry_run import Denoise
from ..hook import ModelProxy, Run


def create_denoiser(run: Run, step_sigmas: Sequence[float]) -> Denoise:
    """`denoise(x, sigma)` on the model of `run`, for any σ. The user's run has `step_sigmas`."""
    is_builtin = is_builtin_guider(run.guider)

    def denoise(x: Tensor, sigma: float) -> Tensor:
        model = run.model
        if not is_builtin:
            starts = [start for start in step_sigmas[:-1] if start >= sigma * (1 - 1e-6)]
            model = copy.copy(model)
            model.inner_model = _pin_sigma(run.guider, step_sigmas, (starts or step_sigmas[:1])[-1])
        denoised: Tensor = model(x, x.new_full([len(x)], sigma), **run.extra_args)
        return denoised

    return denoise


def is_builtin_guider(guider: Any) -> bool:
    """Built-in guiders accept any σ."""
    return Path(inspect.getfile(guider.predict_noise)).parent.name in ("comfy", "comfy_extras")


def _pin_sigma(guider: Any, step_sigmas: Sequence[float], step_start: float) -> ModelProxy:
    def call(_: Any, x: Tensor, sigma: Tensor, model_options: Any, **kwargs: Any) -> Any:
        real_sigmas = model_options["transformer_options"]["sample_sigmas"]
        was_restored = False

        def restore_sigma(
            executor: Any, model: Any, conds: Any, x: Tensor, timestep: Tensor, options: Any
        ) -> Any:
            nonlocal was_restored
            was_restored = True
            timestep = sigma[:1].repeat(len(timestep))
            return executor(model, conds, x, timestep, _replace_sigmas(options, real_sigmas))

        options = _replace_sigmas(model_options, sigma.new_tensor(step_sigmas))
        add_wrapper(WrappersMP.CALC_COND_BATCH, restore_sigma, options, is_model_options=True)
        denoised = guider(x, sigma.new_full(sigma.shape, step_start), options, **kwargs)
        # A guider that bypasses ComfyUI's batching has evaluated the model at the wrong σ.
        return denoised if was_restored else guider(x, sigma, model_options, **kwargs)

    return ModelProxy(call, guider)


def _replace_sigmas(model_options: dict[str, Any], sigmas: Tensor) -> dict[str, Any]:
    options: dict[str, Any] = create_model_options_clone(model_options)
    options["transformer_options"]["sample_sigmas"] = sigmas
    return options
