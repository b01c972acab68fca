"""The parts that several nodes' schemas share, and the validation of their linked inputs."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ...dcw_core import DEFAULT, Schedule
from ...dcw_core.distillation import MODEL_KINDS
from ..runtime.acceleration import MAX_SPEEDUP
from ..runtime.handler import CorrectionHandler
from ..status import Status

CATEGORY = "sampling/DCW"
ScheduleSocket = io.Custom("DCW_SCHEDULE")
STRENGTH = io.Float.Input(
    "strength",
    default=1.0,
    min=-10.0,
    max=10.0,
    step=0.05,
    round=0.001,
    tooltip="Multiplies the whole correction. 1 aims at the image that very many steps give, "
    "and 0 is off.",
)
SCHEDULE = ScheduleSocket.Input(
    "schedule",
    optional=True,
    tooltip="Leave unconnected for the default, which adapts to each run by itself.",
)
MODEL_KIND = io.Combo.Input(
    "model_kind",
    options=list(MODEL_KINDS),
    default="auto",
    optional=True,
    tooltip="Distilled models (Turbo, Lightning, schnell) are skipped, since a correction "
    "ruins them. auto also skips when in doubt. Choose ordinary if the node says that it "
    "skipped an ordinary model.",
)
NOISE = io.Noise.Input(
    "noise",
    optional=True,
    tooltip="Overrides seed. For a later stage of a split run, connect DisableNoise.",
)
SAMPLER = io.Sampler.Input("sampler", tooltip="The sampler that you sample with.")
SIGMAS = io.Sigmas.Input("sigmas", tooltip="The steps that you sample with.")
# The arguments of `create_handler`.
CORRECTION_INPUTS = (STRENGTH, SCHEDULE, MODEL_KIND)

# By input name: its socket's type, and the test of a value.
_SOCKETS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "model": ("MODEL", lambda value: hasattr(value, "add_wrapper_with_key")),
    "guider": ("GUIDER", lambda value: hasattr(value, "model_patcher")),
    "sampler": ("SAMPLER", lambda value: hasattr(value, "sample") and not hasattr(value, "cfg")),
    "sigmas": ("SIGMAS", lambda value: isinstance(value, Tensor) and value.ndim == 1),
    "latent_image": ("LATENT", lambda value: isinstance(value, dict) and "samples" in value),
    "reference": ("LATENT", lambda value: isinstance(value, dict) and "samples" in value),
    "noise": ("NOISE", lambda value: hasattr(value, "generate_noise")),
    "positive": ("CONDITIONING", lambda value: isinstance(value, list)),
    "negative": ("CONDITIONING", lambda value: isinstance(value, list)),
    "vae": ("VAE", lambda value: hasattr(value, "decode") and not isinstance(value, bytes)),
    "schedule": ("DCW_SCHEDULE", lambda value: isinstance(value, Schedule)),
}


def validate_sockets(execute: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates `execute`. ComfyUI checks a link's type, but a wildcard node can pass anything."""

    @wraps(execute)
    def execute_validated(cls: Any, **values: Any) -> Any:
        optional = cls.INPUT_TYPES().get("optional", {})
        for name, value in values.items():
            kind, is_valid = _SOCKETS.get(name, ("", lambda _: True))
            if not (is_valid(value) or (value is None and name in optional)):
                raise TypeError(f"The input {name} needs a {kind}, but got {type(value).__name__}.")
        return execute(cls, **values)

    return execute_validated


def create_handler(
    node: Any, strength: float, schedule: Schedule | None = None, model_kind: str = "auto"
) -> CorrectionHandler:
    status = Status.from_node(node)
    return CorrectionHandler(schedule or DEFAULT, strength, model_kind, status=status)


def create_status_fields() -> dict[str, Any]:
    """What the schema of a node with a status needs. ComfyUI appends to the list."""
    return {"hidden": [io.Hidden.unique_id], "not_idempotent": True}


def create_speedup_input(tooltip: str, *, default: float, optional: bool = False) -> Any:
    limits = {"min": 1.0, "max": MAX_SPEEDUP, "step": 0.1, "round": 0.01}
    return io.Float.Input("speedup", default=default, optional=optional, tooltip=tooltip, **limits)


def create_run_inputs(seed_tooltip: str) -> list[Any]:
    """With NOISE, the arguments of `Runner.from_inputs`."""
    # The usual control starts on "randomize", which would repeat these slow nodes at every Run.
    seed_options = {"default": 0, "min": 0, "max": 2**64 - 1, "control_after_generate": False}
    return [
        io.Guider.Input("guider", tooltip="The model, prompts and guidance that you sample with."),
        SAMPLER,
        SIGMAS,
        io.Latent.Input("latent_image", tooltip="The latent that you start from, with any mask."),
        io.Int.Input("seed", tooltip=seed_tooltip, **seed_options),
    ]
