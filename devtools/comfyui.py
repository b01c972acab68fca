"""A real ComfyUI in this process, with the package loaded as the server loads it."""

import asyncio
import importlib
import os
import sys
import time
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
DEV_DIRECTORY = ROOT / ".dev"
COMFYUI_DIRECTORY = Path(os.environ.get("COMFYUI_PATH", DEV_DIRECTORY / "ComfyUI")).resolve()

_BUILTIN_NODE_FILES = (
    "custom_sampler",
    "advanced_samplers",
    "apg",
    "context_windows",
    "differential_diffusion",
    "eps",
    "model_advanced",
    "perpneg",
)


@cache
def start_comfyui() -> None:
    """Start ComfyUI, and load this checkout unless `load_package` has loaded another."""
    if "DCWApply" not in _import_comfyui().NODE_CLASS_MAPPINGS:
        load_package(ROOT)


def load_package(directory: Path) -> float:
    """Load the custom nodes in `directory`. Returns the load time in seconds."""
    comfy_nodes = _import_comfyui()
    start_time = time.perf_counter()
    _load_nodes(comfy_nodes, directory)
    return time.perf_counter() - start_time


def load_builtin_nodes(*names: str) -> None:
    """Load `comfy_extras/nodes_<name>.py` for each name."""
    for name in names:
        _load_nodes(_import_comfyui(), _get_builtin_node_path(name))


@cache
def _import_comfyui() -> ModuleType:
    # First on the path, because this package also has a `nodes`.
    sys.path.insert(0, str(COMFYUI_DIRECTORY))
    import torch
    from comfy.cli_args import args

    args.cpu = not torch.cuda.is_available()
    args.base_directory = str(DEV_DIRECTORY / "base")
    comfy_nodes = importlib.import_module("nodes")
    comfy_nodes.comfy.utils.set_progress_bar_enabled(False)
    for name in _BUILTIN_NODE_FILES:
        _load_nodes(comfy_nodes, _get_builtin_node_path(name))
    return comfy_nodes


def _get_builtin_node_path(name: str) -> Path:
    return COMFYUI_DIRECTORY / "comfy_extras" / f"nodes_{name}.py"


def _load_nodes(comfy_nodes: ModuleType, path: Path) -> None:
    if not asyncio.run(comfy_nodes.load_custom_node(str(path))):
        raise RuntimeError(f"ComfyUI could not load {path}")


def get_node_class(node_id: str) -> Any:
    start_comfyui()
    return importlib.import_module("nodes").NODE_CLASS_MAPPINGS[node_id]


def import_package_module(name: str) -> ModuleType:
    """A module of the loaded package, such as `nodes.hook`."""
    start_comfyui()
    return import_loaded_module(name)


def import_loaded_module(name: str) -> ModuleType:
    """Like `import_package_module`, in a process where ComfyUI has loaded the package."""
    apply = importlib.import_module("nodes").NODE_CLASS_MAPPINGS["DCWApply"]
    return importlib.import_module(f"{apply.__module__.rpartition('.nodes.')[0]}.{name}")


def get_widget_defaults(node_id: str) -> dict[str, Any]:
    """The default value of each of a node's widgets."""
    return get_declared_defaults(get_node_class(node_id).INPUT_TYPES())


def get_declared_defaults(declared: dict[str, Any]) -> dict[str, Any]:
    defaults = {}
    for name, (kind, *rest) in {**declared["required"], **declared.get("optional", {})}.items():
        options = rest[0] if rest else {}
        choices = kind if isinstance(kind, list) else options.get("options", [])
        if "default" in options or choices:
            defaults[name] = options["default"] if "default" in options else choices[0]
    return defaults


def get_node_outputs(node_id: str, **inputs: Any) -> tuple[Any, ...]:
    """A node's outputs. Widgets that are not given keep their defaults."""
    import torch

    node = get_node_class(node_id)
    runner = node.PREPARE_CLASS_CLONE(None) if hasattr(node, "define_schema") else node()
    with torch.inference_mode():
        outputs = getattr(runner, node.FUNCTION)(**{**get_widget_defaults(node_id), **inputs})
    return tuple(getattr(outputs, "args", outputs))


def execute_node(node_id: str, **inputs: Any) -> Any:
    """A node's first output."""
    return get_node_outputs(node_id, **inputs)[0]
