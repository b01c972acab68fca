"""Reads from the running workflow what the model object lacks: file names and total steps."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from ..prompt_queue import Prompt, get_running_node

_MODEL_LINK = re.compile(
    r"model(?!_patch).*|guider|.*pipe|.*ctx.*|any_\d+|input\d+|on_(true|false)"
)
_SIGMAS_LINK = re.compile("sigmas")
# The last two are those of Nunchaku's and KJNodes' loaders.
_MODEL_FILE_INPUTS = ("ckpt_name", "unet_name", "model_path", "model_name")
_STRENGTH_INPUTS = ("strength_model", "lora_strength", "strength")
_WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth")


class ModelFiles(NamedTuple):
    """File names without directories, which are private and would leak into stored fits."""

    models: list[str]
    loras: list[str]


def find_model_files(model: Any) -> ModelFiles:
    """Find the files of the ModelPatcher `model`. A LoRA leaves no name on it."""
    files = find_upstream_files(*get_running_node())
    # Newer ComfyUI versions record the arguments with which they loaded the base model.
    _, arguments, *_ = getattr(model, "cached_patcher_init", None) or (None, ())
    paths = [path for path in arguments[:1] if isinstance(path, str)]
    return files._replace(models=files.models or [PureWindowsPath(path).name for path in paths])


def find_upstream_files(prompt: Prompt, node_id: str) -> ModelFiles:
    """Find the enabled files that are upstream of the model input of node `node_id`."""
    files = ModelFiles([], [])
    for inputs in _walk_upstream(prompt, node_id, _MODEL_LINK, set()):
        for key, value in inputs.items():
            if key in _MODEL_FILE_INPUTS and isinstance(value, str):
                files.models.append(PureWindowsPath(value).name)
            elif "lora" in key and (lora := _read_lora(inputs, key)):
                files.loras.append(lora)
    return files


def find_upstream_step_count(prompt: Prompt, node_id: str) -> int | None:
    """Find the `steps` input of node `node_id`, or of the nearest source of its sigmas."""
    upstream = _walk_upstream(prompt, node_id, _SIGMAS_LINK, set())
    counts = [inputs.get("steps") for inputs in upstream]
    return next((count for count in reversed(counts) if isinstance(count, int)), None)


def _read_lora(inputs: Mapping[str, Any], key: str) -> str | None:
    """Return the file name of the LoRA in input `key`, or None if it is disabled."""
    # Stack loaders hold each LoRA as an object, or number their inputs: lora_01, strength_01.
    if isinstance(inputs[key], dict):
        inputs, key = inputs[key], "lora"
    suffix = "".join(re.findall(r"_\d+$", key))
    strength = next((inputs[k + suffix] for k in _STRENGTH_INPUTS if k + suffix in inputs), 1.0)
    path = str(inputs.get(key))
    if not inputs.get("on", True) or strength == 0 or not path.endswith(_WEIGHT_SUFFIXES):
        return None
    return PureWindowsPath(path).name


def _walk_upstream(
    prompt: Prompt, node_id: str, link_names: re.Pattern[str], visited: set[str]
) -> Iterator[dict[str, Any]]:
    """Yield the inputs of each node that is reached through `link_names`, sources first."""
    if node_id in visited or node_id not in prompt:
        return
    visited.add(node_id)
    inputs = {key: _resolve_link(prompt, value) for key, value in prompt[node_id]["inputs"].items()}
    for key, value in inputs.items():
        if isinstance(value, list) and value and link_names.fullmatch(key):
            yield from _walk_upstream(prompt, str(value[0]), link_names, visited)
    yield inputs


def _resolve_link(prompt: Prompt, value: Any) -> Any:
    """Follow a link through primitives and switches. It stops at a switch with a computed state."""
    source = prompt.get(str(value[0]), {}) if isinstance(value, list) and value else {}
    inputs = source.get("inputs", {})
    if source.get("class_type", "").startswith("Primitive"):
        return _resolve_link(prompt, inputs.get("value"))
    if "on_true" in inputs or "on_false" in inputs:
        state = _resolve_link(prompt, inputs.get("switch"))
        if isinstance(state, bool):
            return _resolve_link(prompt, inputs.get("on_true" if state else "on_false"))
    return value
