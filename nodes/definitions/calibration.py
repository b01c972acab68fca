"""Fitting the correction to the user's own model."""

from dataclasses import replace
from typing import Any

from comfy_api.latest import io, ui
from torch import Tensor

from ...dcw_core import DEFAULT, Schedule, Table, storage
from ...dcw_core.validation import validate_choice, validate_value
from ..calibration.auto_calibration import AutoCalibrationHandler
from ..calibration.calibrate import FIT_COST_TEXT, METHODS, RUN_COUNTS, calibrate
from ..diagnostics.run_weights import find_run_weights
from ..hook.samplers import get_innermost_sampler
from ..plots import charts
from ..plots.weights_chart import draw_weights_chart
from ..runtime.context import SamplingContext
from ..runtime.options import CorrectionOptions
from ..runtime.runner import Runner
from ..status import Status
from . import inputs
from .inputs import CATEGORY, create_status_fields, validate_sockets

MAX_SAMPLES = 64


class DCWAutoCalibrate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DCWAutoCalibrate",
            display_name="DCW Auto Calibrate",
            category=CATEGORY,
            description="Use it instead of DCW Apply. The first run of a configuration fits the "
            f"correction to your own model, which takes {FIT_COST_TEXT}. "
            "New prompts and seeds reuse the fit.",
            inputs=[
                io.Model.Input("model", tooltip="The model to calibrate and correct."),
                inputs.STRENGTH,
                inputs.MODEL_KIND,
                io.Int.Input(
                    "attempt",
                    optional=True,
                    default=1,
                    min=1,
                    max=1000,
                    tooltip="Raise it by 1 to calibrate again. Earlier attempts are kept.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, corrected in any sampler node.")],
            **create_status_fields(),
        )

    @classmethod
    @validate_sockets
    def execute(cls, model: Any, **options: Any) -> Any:
        handler = AutoCalibrationHandler(status=Status.from_node(cls), **options)
        return io.NodeOutput(handler.patch_model(model))


class DCWCalibrate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DCWCalibrate",
            display_name="DCW Calibrate",
            category=f"{CATEGORY}/calibration",
            description="Fits a schedule that you can save or share to your own model, in "
            f"{FIT_COST_TEXT}. DCW Auto Calibrate does the same with one node.",
            inputs=[
                *inputs.create_run_inputs(
                    "Picks the noise to fit on. Any number will do; 0 is the default."
                ),
                io.Combo.Input(
                    "method",
                    options=list(METHODS),
                    tooltip="fit adds fitted weights to the default's correction. two-stage is the "
                    f"paper's search: up to {RUN_COUNTS['two-stage']} runs, for two numbers to "
                    "type into DCW Schedule (Variance).",
                ),
                io.Int.Input(
                    "samples",
                    default=1,
                    min=1,
                    max=MAX_SAMPLES,
                    tooltip="Batches of latent_image to fit on, and as many to test on. 1 suits a "
                    "full-size latent; try 2 to 4 for a small one. Each adds the same time.",
                ),
                inputs.NOISE,
                inputs.MODEL_KIND,
            ],
            outputs=[
                inputs.ScheduleSocket.Output(
                    display_name="schedule",
                    tooltip="The fit, or the default if the fit gained nothing.",
                ),
                io.Image.Output(display_name="plot", tooltip="Its weights at each step."),
                io.String.Output(display_name="report", tooltip="The gain and the cost, in words."),
                io.String.Output(display_name="table", tooltip="For DCW Schedule (Table)."),
            ],
            is_output_node=True,
            **create_status_fields(),
        )

    @classmethod
    @validate_sockets
    def execute(
        cls, sampler: Any, method: str, samples: int, model_kind: str = "auto", **run_inputs: Any
    ) -> Any:
        validate_choice("method", method, METHODS)
        validate_value("samples", samples, int, ge=1, le=MAX_SAMPLES)
        runner = Runner.from_inputs(sampler=get_innermost_sampler(sampler), **run_inputs)
        charts.require_matplotlib()
        context = runner.context
        schedule: Schedule = DEFAULT
        if reason := CorrectionOptions(model_kind=model_kind).resolve(context).skip_reason:
            report = f"Not calibrated, so schedule is the default: {reason}"
        else:
            try:
                schedule, summary, details = calibrate(runner, method, samples)
            except ValueError as error:
                raise ValueError(f"latent_image cannot be calibrated on: {error}.") from error
            report = f"{summary}\n\n{details}"
        Status.from_node(cls).show(report)
        image, table = _draw_fit(schedule, context), storage.to_text(schedule)
        return io.NodeOutput(schedule, image, report, table, ui=ui.PreviewImage(image, cls=cls))


def _draw_fit(schedule: Schedule, context: SamplingContext) -> Tensor:
    """The fitted weights alone: the default's differ from image to image."""
    title = f"{context.sampler_name}, {context.step_count} steps"
    if schedule == DEFAULT:
        return draw_weights_chart(title, "Nothing is added to the default.", context.sigmas, {})
    fixed = replace(schedule, is_residual=False) if isinstance(schedule, Table) else schedule
    *_, weights = find_run_weights(CorrectionOptions(fixed), context)
    note = "Added after the default's correction." if isinstance(schedule, Table) else ""
    return draw_weights_chart(title, note or f"The {fixed.describe()}.", context.sigmas, weights)


NODES = (DCWAutoCalibrate, DCWCalibrate)
