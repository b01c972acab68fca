"""DCW Schedule Plot."""

from dataclasses import replace
from typing import Any

import comfy.samplers
from comfy_api.latest import io, ui
from torch import Tensor

from ..diagnostics.run_weights import find_run_weights
from ..hook import get_handler, is_attached
from ..hook.samplers import validate_sampler
from ..plots.weights_chart import draw_weights_chart
from ..runtime.context import SamplingContext
from ..runtime.options import CorrectionOptions
from ..runtime.run_log import logged_runs
from . import inputs
from .inputs import CATEGORY, create_status_fields, validate_sockets


class DCWSchedulePlot(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DCWSchedulePlot",
            display_name="DCW Schedule Plot",
            category=f"{CATEGORY}/inspect",
            description="Shows each step's weights: those that the latest run applied, or those of "
            "a connected schedule. It does not sample.",
            inputs=[
                io.Model.Input("model", tooltip="The model that you sample with."),
                inputs.SAMPLER,
                inputs.SIGMAS,
                *inputs.CORRECTION_INPUTS,
                io.Float.Input(
                    "cfg",
                    optional=True,
                    default=1.0,
                    min=0.0,
                    max=100.0,
                    step=0.1,
                    tooltip="Any value will do: no schedule's weights depend on it.",
                ),
                io.Latent.Input(
                    "latent",
                    optional=True,
                    tooltip="Connect the sampler's output, so that the plot waits for its run.",
                ),
            ],
            outputs=[io.Image.Output(tooltip="The plot.")],
            is_output_node=True,
            **create_status_fields(),
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> Any:
        """A new run changes the plot, although no input changes."""
        return logged_runs[-1].serial_number if logged_runs else None

    @classmethod
    @validate_sockets
    def execute(
        cls,
        model: Any,
        sampler: Any,
        sigmas: Tensor,
        cfg: float = 1.0,
        latent: Any = None,
        **values: Any,
    ) -> Any:
        validate_sampler(sampler)
        options = inputs.create_handler(cls, **values)
        if values.get("schedule") is None and is_attached(model, sampler):
            handler = get_handler(model, sampler)
            disabled = CorrectionOptions(strength=0.0)
            upstream = handler if isinstance(handler, CorrectionOptions) else disabled
            strength = upstream.strength if options.strength == 1 else options.strength
            options = replace(options, schedule=upstream.schedule, strength=strength)
        context = SamplingContext.from_run(comfy.samplers.CFGGuider(model), sampler, sigmas)
        note, step_sigmas, weights = find_run_weights(options, context)
        options.status.show(note)
        title = f"{context.sampler_name}, {len(step_sigmas[1:])} steps"
        image = draw_weights_chart(title, note, step_sigmas, weights)
        return io.NodeOutput(image, ui=ui.PreviewImage(image, cls=cls))


NODES = (DCWSchedulePlot,)
