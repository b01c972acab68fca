"""Inspection of a sampler object, through any wrappers around it."""

import inspect
from typing import Any

# The built-in functions whose names are not those in the sampler list.
_DISPLAY_NAMES = {
    "unipc": "uni_pc",
    "unipc_bh2": "uni_pc_bh2",
    "dpm_fast_function": "dpm_fast",
    "dpm_adaptive_function": "dpm_adaptive",
}


class UncorrectableSamplerError(ValueError):
    def __init__(self, sampler: Any, reason: str) -> None:
        name = get_display_name(sampler)
        super().__init__(
            f"DCW cannot correct the sampler {name}: {reason}. "
            "Choose another sampler, or set strength to 0."
        )


def validate_sampler(sampler: Any) -> None:
    if not hasattr(sampler, "sampler_function"):
        raise UncorrectableSamplerError(sampler, "it has no sampler_function")


def get_display_name(sampler: Any) -> str:
    """The sampler list's name for the innermost sampler, else its function's or its class's."""
    sampler = get_innermost_sampler(sampler)
    function = inspect.unwrap(getattr(sampler, "sampler_function", sampler))
    function = getattr(function, "func", function)  # A partial.
    name = str(getattr(function, "__qualname__", type(function).__name__))
    name = name.rpartition("<locals>.")[2].removeprefix("sample_")
    is_ddim = name == "euler" and getattr(sampler, "inpaint_options", {}).get("random")
    return "ddim" if is_ddim else _DISPLAY_NAMES.get(name, name)


def have_same_update_rule(*names: str) -> bool:
    """Tables of version 1 hold a function's name, and ddim is euler but for how it inpaints."""
    return len({(_DISPLAY_NAMES | {"ddim": "euler"}).get(name, name) for name in names}) == 1


def round_last_sigma(sigma: float) -> float:
    """uni_pc overwrites a last σ of 0 with 0.001, in a tensor that ComfyUI caches."""
    return 0.0 if sigma < 0.0011 else sigma


def get_sampler_options(sampler: Any) -> dict[str, Any]:
    return getattr(get_innermost_sampler(sampler), "extra_options", {})


def get_innermost_sampler(sampler: Any) -> Any:
    return get_sampler_chain(sampler)[-1]


def get_sampler_chain(sampler: Any) -> list[Any]:
    """Outermost first. Wrappers such as Detail Daemon keep their sampler among their options."""
    options = getattr(sampler, "extra_options", {}).values()
    wrapped = [option for option in options if hasattr(option, "sampler_function")]
    return [sampler, *get_sampler_chain(wrapped[0])] if len(wrapped) == 1 else [sampler]


def get_builtin_name(sampler: Any) -> str | None:
    """The name of the sampler's function, if that is built in and nothing wraps it."""

    def get_module_name(function: Any) -> str:
        """Unlike `__module__`, a wrapper does not copy this."""
        return str(getattr(function, "__globals__", {}).get("__name__"))

    function = inspect.unwrap(
        sampler.sampler_function, stop=lambda f: not get_module_name(f).startswith("torch.")
    )
    return function.__qualname__ if get_module_name(function).startswith("comfy.") else None
