"""The paper's three strategies for λ, as nodes."""

from typing import Any

from comfy_api.latest import io

from ...dcw_core import Constant, Piecewise, Variance
from ...dcw_core.schedules.strategies import Strategy
from ...dcw_core.wavelets.filters import MAX_LEVELS, WAVELETS
from ..status import Status
from . import inputs
from .inputs import CATEGORY, create_status_fields

_ADAPTIVE_TOOLTIP = (
    "adaptive, the default, scales low and high by the contrast that each step loses."
)
_DDPM_WARNING = (
    "Use form ddpm only with the samplers ddpm and euler_ancestral: it ruins euler's images."
)
_FORM_TOOLTIP = (
    f"{_ADAPTIVE_TOOLTIP} literal applies them as typed at every step: try a tenth of the values."
)


class DCWScheduleVariance(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DCWScheduleVariance",
            display_name="DCW Schedule (Variance)",
            category=f"{CATEGORY}/schedules",
            description="The paper's correction alone: it restores contrast, coarse shapes early "
            "and fine detail late. With no schedule, a DCW node does more than this.",
            inputs=_create_inputs(
                Variance,
                f"{_ADAPTIVE_TOOLTIP} edm is the authors' code. ddpm is the paper's equations. "
                f"{_DDPM_WARNING}",
            ),
            outputs=[_create_output()],
            **create_status_fields(),
        )

    @classmethod
    def execute(cls, **values: Any) -> Any:
        return _report_schedule(cls, Variance(**values))


class DCWSchedulePiecewise(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        threshold = _create_fraction_input(
            "threshold",
            Piecewise.threshold,
            "How far through the denoising the correction switches from low to high. 0 is all "
            "high and 1 all low; 0.3 to 0.7 is the useful range.",
        )
        return io.Schema(
            node_id="DCWSchedulePiecewise",
            display_name="DCW Schedule (Piecewise)",
            category=f"{CATEGORY}/schedules",
            description="Corrects only coarse shapes up to a threshold, and only detail after it.",
            inputs=_create_inputs(Piecewise, _FORM_TOOLTIP, threshold),
            outputs=[_create_output()],
            **create_status_fields(),
        )

    @classmethod
    def execute(cls, **values: Any) -> Any:
        return _report_schedule(cls, Piecewise(**values))


class DCWScheduleConstant(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DCWScheduleConstant",
            display_name="DCW Schedule (Constant)",
            category=f"{CATEGORY}/schedules",
            description="Corrects coarse shapes and fine detail in a constant ratio.",
            inputs=_create_inputs(Constant, _FORM_TOOLTIP),
            outputs=[_create_output()],
            **create_status_fields(),
        )

    @classmethod
    def execute(cls, **values: Any) -> Any:
        return _report_schedule(cls, Constant(**values))


def _report_schedule(node: Any, schedule: Strategy) -> Any:
    warning = f" {_DDPM_WARNING}" * (schedule.form == "ddpm")
    Status.from_node(node).show(f"Gives the {schedule.describe()}.{warning}")
    return io.NodeOutput(schedule)


def _create_inputs(strategy: type[Strategy], form_tooltip: str, *extra_inputs: Any) -> list[Any]:
    return [
        _create_lambda_input(
            "low", strategy.low, "λ for coarse shapes and contrast. 0 is off; try up to 0.06."
        ),
        _create_lambda_input(
            "high", strategy.high, "λ for fine detail. 0 is off; try up to 0.015."
        ),
        *extra_inputs,
        io.Combo.Input("form", options=list(strategy.forms), tooltip=form_tooltip),
        io.Combo.Input(
            "wavelet",
            options=list(WAVELETS),
            tooltip="How bands are split. haar, the default, is the paper's and the fastest; "
            "db2 to db4 and sym4 are smoother.",
        ),
        io.Int.Input(
            "levels",
            default=strategy.levels,
            min=1,
            max=MAX_LEVELS,
            tooltip="1 is the paper's. 2 to 4 make the low band coarser; high covers the rest.",
        ),
        _create_fraction_input(
            "start_percent", 0.0, "Where the correction starts. 0 is the first step; try 0 to 0.3."
        ),
        _create_fraction_input(
            "end_percent",
            1.0,
            "Where the correction stops. 1 is never; stopping early can leave blotches.",
        ),
    ]


def _create_lambda_input(name: str, default: float, tooltip: str) -> Any:
    return io.Float.Input(
        name, default=default, min=-1.0, max=1.0, step=0.0001, round=0.0001, tooltip=tooltip
    )


def _create_fraction_input(name: str, default: float, tooltip: str) -> Any:
    return io.Float.Input(name, default=default, min=0.0, max=1.0, step=0.01, tooltip=tooltip)


def _create_output() -> Any:
    return inputs.ScheduleSocket.Output(tooltip="For the schedule input of any DCW node.")


NODES = (DCWScheduleVariance, DCWSchedulePiecewise, DCWScheduleConstant)
