"""Identifies a configuration by its behaviour: its predictions on a fixed, small input.

Weights, LoRAs, patches and guidance change the fingerprint. The prompt, with any ControlNet, is
replaced by a constant, so that a new one changes nothing.
"""

import math
import weakref
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from comfy.model_management import InterruptProcessingException
from torch import Tensor

from ..hook import Run
from ..runtime.context import SamplingContext
from ..runtime.denoiser import create_denoiser
from ..runtime.outer_sample import OuterSampleCall
from ..runtime.runner import Runner
from ..status import logger

# Predictions within this relative difference count as equal.
TOLERANCE = 0.01
_MAX_AXIS_LENGTH = 32
_MAX_STEP_COUNT = 32
_TOKEN_COUNT = 77
_VALUES_PER_STEP = 64
# The entries of a conditioning that belong to the model's configuration, and not to the prompt.
_CONFIGURATION_KEYS = ("hooks", "guidance", "uuid")
_RUN_STATE = ("model_patcher", "model_options", "original_conds", "conds")

# By ModelPatcher, which ComfyUI replaces whenever a node before it changes.
_cache: weakref.WeakKeyDictionary[Any, dict[Hashable, Tensor]] = weakref.WeakKeyDictionary()


def get_fingerprint(context: SamplingContext, call: OuterSampleCall) -> Tensor | None:
    """Return the fingerprint as [step, value], or None if the model fails on the test input."""
    fingerprints = _cache.setdefault(context.model, {})
    shapes = [
        torch.Size([1, shape[1], *(min(length, _MAX_AXIS_LENGTH) for length in shape[2:])])
        for shape in call.shapes
    ]
    key = _get_guider_key(context.guider), *context.sigmas, *shapes
    if key not in fingerprints:
        try:
            fingerprints[key] = _measure_predictions(_create_runner(context, call, shapes))
        except InterruptProcessingException:
            raise
        except Exception as error:  # A model or a patch may need any of the inputs that it lacks.
            logger.info("DCW: The model failed on the test input: %r", error)
            return None  # Not cached, since the cause may be a temporary lack of memory.
    return fingerprints[key]


def _create_runner(
    context: SamplingContext, call: OuterSampleCall, shapes: list[torch.Size]
) -> Runner:
    packed_shape = (1, 1, sum(shape.numel() for shape in shapes))
    latent = call.latent.new_zeros(shapes[0] if len(shapes) == 1 else packed_shape)
    test_call = replace(call, noise=latent, latent=latent)
    # Of each prompt's entries, one remains for each group of hooks.
    conds = {
        name: [
            _replace_prompt(cond, 0 if "negative" in name else index)
            for cond in {cond.get("hooks"): cond for cond in entries}.values()
        ]
        for index, (name, entries) in enumerate(call.guider.conds.items(), 1)
    }
    options = {"denoise_mask": None, "seed": 0, "latent_shapes": shapes}

    def launch(sampler: Any, sigmas: Tensor, _: int) -> Any:
        return test_call.execute_trial(sampler, sigmas, conds, **options)

    return Runner(context, launch)


def _measure_predictions(runner: Runner) -> Tensor:
    conditions, sigmas = runner.context.conditions, runner.context.sigmas
    indices = torch.linspace(0, len(sigmas) - 2, min(len(sigmas) - 1, _MAX_STEP_COUNT)).round()
    rows = []

    def record_velocities(run: Run) -> Tensor:
        denoise = create_denoiser(run, sigmas)
        # Seeds the global generators too, which some patches draw from. The runner restores them.
        noise = torch.randn(run.x.shape, generator=torch.manual_seed(0))
        positions = torch.randperm(noise.numel())[:_VALUES_PER_STEP]
        for sigma in (sigmas[int(index)] for index in indices):
            signal, noise_std = conditions.get_signal_scale(sigma), conditions.get_noise_std(sigma)
            state_std = conditions.get_state_std(sigma)
            denoised = denoise((state_std * noise).to(run.x), sigma).cpu()
            # The velocity has one scale at every σ, whereas the prediction approaches the input.
            velocity = (signal * noise - state_std * denoised) / noise_std
            rows.append(velocity.flatten()[positions])
        return run.x

    runner.execute(record_velocities)
    if not torch.stack(rows).isfinite().all():
        raise ValueError("The model's prediction has NaN or infinite values.")
    return torch.stack(rows).float()


def is_same_fingerprint(fingerprint: Tensor, other: Tensor) -> bool:
    if fingerprint.shape != other.shape:
        return False
    # A velocity's usual size is 1. The floor keeps the test meaningful where it is near 0.
    norms = fingerprint.norm(dim=1).clamp(min=0.1 * fingerprint.shape[1] ** 0.5)
    return bool(((fingerprint - other).norm(dim=1) <= TOLERANCE * norms).all())


def _get_guider_key(guider: Any) -> Hashable:
    """Equal for two guiders of one ModelPatcher only if their fingerprints are equal."""
    settings = {name: value for name, value in vars(guider).items() if name not in _RUN_STATE}
    conds = frozenset(
        (name, repr(cond.get("guidance")), cond.get("hooks") and weakref.ref(cond["hooks"]))
        for name, entries in guider.conds.items()
        for cond in entries
    )
    return type(guider).__qualname__, repr(settings), conds


def _replace_prompt(cond: dict[str, Any], index: int) -> dict[str, Any]:
    """Each `index` gives other embeddings, or guidance would have no effect. 0 gives zeros."""
    test_cond = {key: cond[key] for key in _CONFIGURATION_KEYS if key in cond}
    test_cond["model_conds"] = {}
    for key in ("cross_attn", "pooled_output"):
        if isinstance(embedding := cond.get(key), Tensor):
            shape = [1, *embedding.shape[1:]]
            if key == "cross_attn":
                shape[-2] = _TOKEN_COUNT
            chirp = (index * torch.arange(math.prod(shape), dtype=torch.float64).square()).cos()
            test_cond[key] = (chirp * bool(index)).view(shape).to(embedding.dtype)
    return test_cond
