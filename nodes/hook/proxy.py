"""A proxy for the model that a sampler calls."""

import copy
from collections.abc import Callable
from typing import Any

_get_field = object.__getattribute__


class ModelProxy:
    """Sends calls to `call(model, ...)`. Every attribute is the model's, even its class."""

    def __init__(self, call: Callable[..., Any], model: Any) -> None:
        _get_field(self, "__dict__").update(call=call, model=model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _get_field(self, "call")(_get_field(self, "model"), *args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        is_own = name == "__call__"
        return _get_field(self, name) if is_own else getattr(_get_field(self, "model"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_get_field(self, "model"), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_get_field(self, "model"), name)

    def __copy__(self) -> "ModelProxy":
        return ModelProxy(_get_field(self, "call"), copy.copy(_get_field(self, "model")))
