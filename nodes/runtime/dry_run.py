"""Runs ComfyUI's samplers without the model, and without side effects."""

import copy
import inspect
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import comfy.model_management
import numpy as np
import torch
from comfy.patcher_extension import copy_nested_dicts
from comfy.samplers import KSamplerX0Inpaint
from torch import Tensor

from ...dcw_core import Corrector, RehearsalError, Sampler
from ...dcw_core.dry_run import Denoise
from ..hook import ModelProxy, Run
from ..hook.samplers import UncorrectableSamplerError, get_builtin_name

_REQUIRES_MODEL = "the sampler runs only on the real model"


def create_dry_run_sampler(guider: Any, sampler: Any) -> Sampler:
    """Return `sampler` as a loop that takes any denoiser. `guider` supplies other attributes."""

    def run(denoise: Denoise, x: Tensor, sigmas: Sequence[float], corrector: Corrector) -> Tensor:
        sigma_tensor = torch.tensor(sigmas)
        options = copy_nested_dicts(sampler.extra_options)
        model_options = {"transformer_options": {"sample_sigmas": sigma_tensor}}
        extra_args = {"model_options": model_options, "seed": 0, "denoise_mask": None}
        options |= {"extra_args": extra_args, "callback": None, "disable": True}
        if "noise_sampler" in inspect.signature(sampler.sampler_function).parameters:
            options["noise_sampler"] = _create_noise_sampler(x)
        model = _create_model_stub(guider, denoise, x, sigma_tensor)
        dry_run = Run(sampler, model, x, sigma_tensor, options, [x.shape])
        try:
            with fork_random_state(), _use_one_thread():
                torch.default_generator.manual_seed(0)
                return dry_run.sample(corrector, is_dry_run=True).x.float()
        except (RehearsalError, comfy.model_management.InterruptProcessingException):
            raise
        except UncorrectableSamplerError as error:
            raise RehearsalError("the sampler hides its steps") from error
        except Exception as error:  # Another package's code, which may need anything of a model.
            raise RehearsalError(_REQUIRES_MODEL) from error

    return Sampler(run, _get_cache_key(guider, sampler))


@contextmanager
def fork_random_state() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch on exit."""
    device = comfy.model_management.get_torch_device()
    python, numpy = random.getstate(), np.random.get_state()
    devices = [device] if device.type in ("cuda", "xpu", "mps") else []
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def _use_one_thread() -> Iterator[None]:
    """Starting more threads takes longer than the small sums of deis and er_sde."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _get_cache_key(guider: Any, sampler: Any) -> Hashable:
    """Another package's function may forward to a sampler that changes, so it gets a new key."""
    name, options = get_builtin_name(sampler), sampler.extra_options
    is_scalar = all(isinstance(value, int | float | str | None) for value in options.values())
    # The model's shift decides where sa_solver injects noise.
    sampling = guider.model_patcher.get_model_object("model_sampling")
    middle_sigma = float(sampling.percent_to_sigma(0.5))
    return (name, middle_sigma, *sorted(options.items())) if name and is_scalar else object()


def _create_noise_sampler(x: Tensor) -> Callable[[Any, Any], Tensor]:
    """A faster substitute for ComfyUI's Brownian tree. dpmpp_sde draws twice from each σ."""
    last = 0.0, 0.0, x

    def sample_noise(sigma: Any, sigma_next: Any) -> Tensor:
        nonlocal last
        start, end, noise = float(sigma), float(sigma_next), torch.randn_like(x)
        if start == last[0] > last[1] > end:
            overlap = (start - last[1]) / (start - end)
            noise = overlap**0.5 * last[2] + (1 - overlap) ** 0.5 * noise
        last = start, end, noise
        return noise

    return sample_noise


def _create_model_stub(guider: Any, denoise: Denoise, start: Tensor, sigmas: Tensor) -> ModelProxy:
    """It has the real model's attributes, with copies of those that a sampler may modify."""

    def call(_: Any, x: Tensor, sigma: Tensor, *__: Any, **options: Any) -> Tensor:
        if options.get("model_options", {}).get("sampler_post_cfg_function"):
            raise RehearsalError("the sampler reads the negative prompt too, as CFG++ does")
        return denoise(x.to(start), float(sigma.max())).to(x)

    def raise_requires_model(*_: Any, **__: Any) -> NoReturn:
        raise RehearsalError(_REQUIRES_MODEL)

    guider = copy.copy(guider)
    guider.inner_model = guider.model_patcher.model
    guider.model_options = copy_nested_dicts(guider.model_options)
    conds = getattr(guider, "conds", guider.original_conds)
    guider.conds = {name: c and list(map(copy_nested_dicts, c)) for name, c in conds.items()}
    model = KSamplerX0Inpaint(ModelProxy(raise_requires_model, guider), sigmas)
    model.noise, model.latent_image = start, torch.zeros_like(start)
    return ModelProxy(call, model)
