"""The ComfyUI side: thin node classes around `dcw_core`, and the hook that they share."""

from comfy_api.latest import ComfyExtension

from .definitions import (
    bias_probe,
    calibration,
    compare,
    noise_schedule,
    sampling,
    schedule_plot,
    schedules,
    stored_schedules,
)

_MODULES = (
    sampling,
    calibration,
    schedules,
    stored_schedules,
    schedule_plot,
    bias_probe,
    compare,
    noise_schedule,
)


class DCWExtension(ComfyExtension):
    async def get_node_list(self) -> list[type]:
        return [node for module in _MODULES for node in module.NODES]
