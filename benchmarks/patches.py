"""ComfyUI's own guidance patches, applied through its nodes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from devtools.comfyui import execute_node

from .models import BenchmarkModel
from .run_config import RunConfig

STEP_CACHES = ("LazyCache", "EasyCache")
_LORA_RANK = 2


@dataclass(frozen=True)
class GuiderInputs:
    """`switch_percents` are the sampling percentages at which the prediction is discontinuous."""

    model: Any
    positive: Any
    negative: Any
    switch_percents: tuple[float, ...] = ()


type ApplyPatch = Callable[[GuiderInputs, RunConfig, BenchmarkModel], GuiderInputs]


def _create_node_patch(node_id: str, *input_names: str) -> ApplyPatch:
    def apply_node(inputs: GuiderInputs, config: RunConfig, _: BenchmarkModel) -> GuiderInputs:
        values = dict(zip(input_names, config.patch.values, strict=True))
        return replace(inputs, model=execute_node(node_id, model=inputs.model, **values))

    return apply_node


def _limit_range(conditioning: Any, start: float, end: float) -> Any:
    return execute_node(
        "ConditioningSetTimestepRange", conditioning=conditioning, start=start, end=end
    )


def _apply_interval(inputs: GuiderInputs, config: RunConfig, _: BenchmarkModel) -> GuiderInputs:
    """Outside the interval the negative prompt equals the positive one, so CFG has no effect."""
    start, end = config.patch.values
    negative = _limit_range(inputs.negative, start, end) + _limit_range(inputs.positive, end, 1.0)
    if start > 0:
        negative += _limit_range(inputs.positive, 0.0, start)
    return replace(inputs, negative=negative, switch_percents=(start, end))


def _switch_prompt(inputs: GuiderInputs, first_prompt: Any, percent: float) -> GuiderInputs:
    positive = _limit_range(first_prompt, 0.0, percent) + _limit_range(inputs.positive, percent, 1)
    return replace(inputs, positive=positive, switch_percents=(percent,))


def _apply_late_prompt(inputs: GuiderInputs, config: RunConfig, _: BenchmarkModel) -> GuiderInputs:
    return _switch_prompt(inputs, inputs.negative, config.patch.values[0])


def _apply_prompt_switch(
    inputs: GuiderInputs, config: RunConfig, model: BenchmarkModel
) -> GuiderInputs:
    first_prompt = model.create_prompt(config.image_count, config.seed + 1)
    return _switch_prompt(inputs, first_prompt, config.patch.values[0])


def _apply_scheduled_lora(
    inputs: GuiderInputs, config: RunConfig, model: BenchmarkModel
) -> GuiderInputs:
    """A random LoRA, with half the RMS of its layer, whose strength changes at a keyframe."""
    import comfy.hooks

    percent, first_strength, second_strength = config.patch.values
    layer = f"diffusion_model.network.{model.lora_layer}"
    weight = model.patcher.model.get_submodule(layer).weight.cpu()
    # The starting noise uses `seed`, and ancestral samplers use `seed + 1`.
    generator = torch.Generator().manual_seed(config.seed + 2)
    up = torch.randn(weight.shape[0], _LORA_RANK, generator=generator) / (2 * _LORA_RANK**0.5)
    down = torch.randn(_LORA_RANK, weight.shape[1], generator=generator) * weight.std(0)
    lora = {f"{layer}.lora_up.weight": up, f"{layer}.lora_down.weight": down}
    keyframes = execute_node(
        "CreateHookKeyframe",
        strength_mult=second_strength,
        start_percent=percent,
        prev_hook_kf=execute_node("CreateHookKeyframe", strength_mult=first_strength),
    )
    hooks = comfy.hooks.create_hook_lora(lora, strength_model=1.0, strength_clip=0.0)
    hooks = execute_node("SetHookKeyframes", hooks=hooks, hook_kf=keyframes)
    positive, negative = (
        execute_node("ConditioningSetProperties", cond_NEW=prompt, hooks=hooks)
        for prompt in (inputs.positive, inputs.negative)
    )
    return GuiderInputs(inputs.model, positive, negative, (percent,))


PATCHES: dict[str, ApplyPatch] = {
    "none": lambda inputs, *_: inputs,
    "APG": _create_node_patch("APG", "eta", "norm_threshold", "momentum"),
    "RescaleCFG": _create_node_patch("RescaleCFG", "multiplier"),
    "CFGZeroStar": _create_node_patch("CFGZeroStar"),
    "CFGNorm": _create_node_patch("CFGNorm"),
    "TCFG": _create_node_patch("TCFG"),
    "PAG": _create_node_patch("PerturbedAttentionGuidance", "scale"),
    "guidance interval": _apply_interval,
    "late prompt": _apply_late_prompt,
    "prompt switch": _apply_prompt_switch,
    "scheduled LoRA": _apply_scheduled_lora,
    **{name: _create_node_patch(name, "reuse_threshold") for name in STEP_CACHES},
}
