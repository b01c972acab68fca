"""A second device for a machine that has only a CPU, as strict as the strictest real ones.

with SimulatedDevice() as device:
    sample_latent(device.load_model(model), latent)
device.read_count  # How often a real device would have been synchronised with.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# It differs from "cpu" wherever devices are compared, and yet a Generator accepts it.
DEVICE = torch.device("cpu", 1)
_CPU = torch.device("cpu")
_READS = {"item", "tolist", "equal", "allclose", "nonzero", "__bool__", "__float__", "__int__"}


class OnDevice(Tensor):
    """A marker class. `SimulatedDevice` gives it its behaviour."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class SimulatedDevice(TorchFunctionMode):
    """Raises on mixed devices and on float64, and counts the reads of values on the device."""

    read_count = 0

    def load_model(self, model: Any) -> Any:
        """A clone of `model` that samples on this device. ComfyUI moves the shared weights."""
        clone = model.clone()
        clone.load_device = DEVICE
        return clone

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if name == "__get__":
            name = func.__self__.__name__  # type: ignore[attr-defined]
        tensors = list(_find_tensors([args, list(kwargs.values())]))
        has_device_input = any(isinstance(tensor, OnDevice) for tensor in tensors)
        if has_device_input and name in ("device", "is_cpu"):
            return DEVICE if name == "device" else False
        if has_device_input and name in ("numpy", "__array__"):
            raise TypeError("A tensor on the simulated device was handed to numpy.")
        if has_device_input and name not in ("to", "copy_") and not name.startswith("new_"):
            _check_one_device(name, tensors)
        has_device_output = _is_result_on_device(name, args, kwargs, has_device_input)
        self.read_count += has_device_input and (name in _READS or not has_device_output)
        cpu_kwargs = {key: _replace_device(value) for key, value in kwargs.items()}
        result = func(*map(_replace_device, args), **cpu_kwargs)
        if type(result) in (tuple, list):
            return type(result)(_move_tensor(part, has_device_output) for part in result)
        return _move_tensor(result, has_device_output)


def _is_result_on_device(
    name: str, args: Any, kwargs: dict[str, Any], has_device_input: bool
) -> bool:
    targets = [kwargs.get("device"), *(args[1:2] if name == "to" else ())]
    for target in targets:
        if isinstance(target, Tensor):
            return isinstance(target, OnDevice)
        if isinstance(target, str | torch.device):
            return torch.device(target) == DEVICE
    return isinstance(args[0], OnDevice) if name == "copy_" else has_device_input and name != "cpu"


def _check_one_device(name: str, tensors: list[Tensor]) -> None:
    """As on a GPU, a single number may come from the CPU, and so may an index."""
    for tensor in tensors[:1] if name == "__getitem__" else tensors:
        if not isinstance(tensor, OnDevice) and tensor.ndim > 0:
            raise RuntimeError(f"{name} got tensors on the CPU and on the simulated device.")


def _move_tensor(value: Any, on_device: bool) -> Any:
    if not isinstance(value, Tensor):
        return value
    if on_device and value.dtype == torch.float64:
        raise TypeError("The simulated device has no float64.")
    if isinstance(value, OnDevice) == on_device:
        return value
    return value.as_subclass(OnDevice) if on_device else value.as_subclass(Tensor).clone()


def _replace_device(value: Any) -> Any:
    return _CPU if isinstance(value, torch.device) and value == DEVICE else value


def _find_tensors(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from _find_tensors(value)
