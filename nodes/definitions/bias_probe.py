"""Measures the SNR-t bias on the user's own model."""

from typing import Any

from comfy_api.latest import io, ui

from ...dcw_core import Schedule
from ..diagnostics.bias_runs import measure_bias
from ..plots import charts
from ..plots.bias_chart import draw_bias_chart
from ..runtime.runner import Runner
from . import inputs
from .inputs import CATEGORY, create_status_fields, validate_sockets


class DCWBiasProbe(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DCWBiasProbe",
            display_name="DCW Bias Probe",
            category=f"{CATEGORY}/inspect",
            description="Measures how much closer to the reference solution DCW gets on your "
            "model, and says what to do. It takes about 7 runs.",
            inputs=[
                *inputs.create_run_inputs("Picks the noise to measure with. Any number will do."),
                inputs.STRENGTH,
                inputs.SCHEDULE,
                io.Latent.Input(
                    "reference",
                    optional=True,
                    tooltip="Encoded images for the plot. Without them it samples its own.",
                ),
                inputs.NOISE,
                inputs.MODEL_KIND,
            ],
            outputs=[
                io.Image.Output(display_name="plot", tooltip="The curves."),
                io.String.Output(display_name="report", tooltip="The gain, and what to do."),
            ],
            is_output_node=True,
            **create_status_fields(),
        )

    @classmethod
    @validate_sockets
    def execute(
        cls,
        strength: float,
        schedule: Schedule | None = None,
        reference: dict[str, Any] | None = None,
        model_kind: str = "auto",
        **run_inputs: Any,
    ) -> Any:
        handler = inputs.create_handler(cls, strength, schedule, model_kind)
        runner = Runner.from_inputs(**run_inputs)
        charts.require_matplotlib()
        bias = measure_bias(runner, handler, run_inputs["latent_image"], reference)
        handler.status.show(bias.format_report())
        image = draw_bias_chart(bias)
        return io.NodeOutput(image, bias.format_report(), ui=ui.PreviewImage(image, cls=cls))


NODES = (DCWBiasProbe,)
