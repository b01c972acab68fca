"""DCW Compare."""

from typing import Any

import comfy.model_management
from comfy_api.latest import io, ui
from torch import Tensor

from ...dcw_core import Schedule
from ..diagnostics.comparison import compare_acceleration, compare_strengths
from ..plots.contact_sheet import draw_contact_sheet
from ..runtime.acceleration import AccelerationHandler
from ..runtime.latent_layout import get_latent_shapes, get_streams
from ..runtime.runner import Runner
from ..runtime.skip_reasons import get_reference_skip_reason
from . import inputs
from .inputs import CATEGORY, create_status_fields, validate_sockets
from .strength_list import MAX_CELLS, parse_strengths

_MAX_IMAGE_COUNT = 16


class DCWCompare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DCWCompare",
            display_name="DCW Compare",
            category=f"{CATEGORY}/inspect",
            description="Samples one seed with and without DCW, and shows all side by side.",
            inputs=[
                *inputs.create_run_inputs("Any number will do. Every cell gets the same noise."),
                io.Vae.Input("vae", tooltip="The VAE that decodes the results."),
                io.String.Input(
                    "strengths",
                    default="0, 0.5, 1, 1.5",
                    multiline=True,
                    dynamic_prompts=False,
                    tooltip=f"Up to {MAX_CELLS} strengths; 0 to 2 is the useful range. 0, which is "
                    "off, is always included. Write decimals with a point.",
                ),
                inputs.SCHEDULE,
                inputs.NOISE,
                inputs.MODEL_KIND,
                io.Boolean.Input(
                    "many_step",
                    optional=True,
                    default=False,
                    tooltip="Adds the image that very many steps give. It takes about 3 runs.",
                ),
                inputs.create_speedup_input(
                    "Above 1, shows the run at full steps, with DCW Accelerate, and on its steps "
                    "with no correction, each with its time. It ignores strengths and schedule.",
                    default=1.0,
                    optional=True,
                ),
            ],
            outputs=[io.Image.Output(tooltip="The labelled sheet.")],
            is_output_node=True,
            **create_status_fields(),
        )

    @classmethod
    @validate_sockets
    def execute(
        cls,
        vae: Any,
        strengths: str,
        schedule: Schedule | None = None,
        model_kind: str = "auto",
        many_step: bool = False,
        speedup: float = 1.0,
        **run_inputs: Any,
    ) -> Any:
        options = inputs.create_handler(cls, 1.0, schedule, model_kind)
        acceleration = AccelerationHandler(model_kind=model_kind, speedup=speedup)
        runner = Runner.from_inputs(**run_inputs)
        context = runner.context
        shapes = get_latent_shapes(context.model, run_inputs["latent_image"])
        if len(shapes[0]) < 4 or "Audio" in context.conditions.family:
            raise ValueError("latent_image is not an image or a video, so cannot be shown.")

        # All sampling comes first, so that the model and the VAE are each loaded only once.
        if speedup > 1:
            cells, note = compare_acceleration(runner, acceleration)
        else:
            options.validate_run(context, shapes)
            cells, note = compare_strengths(runner, options, parse_strengths(strengths))
        if many_step and (reason := get_reference_skip_reason(context, model_kind)):
            ending = " either." if reason in note else f": {reason}"
            note += f" There is no reference image{ending}"
        elif many_step:
            call_count = runner.get_reference_call_count()
            runner.set_remaining_calls(call_count)
            cells["many steps"] = runner.sample_reference(call_count)
        runner.set_remaining_calls(0)
        options.status.show(note)
        decoded = [(label, _decode_images(vae, samples)) for label, samples in cells.items()]
        image = draw_contact_sheet(decoded, note)
        return io.NodeOutput(image, ui=ui.PreviewImage(image, cls=cls))


def _decode_images(vae: Any, samples: Any) -> Tensor:
    """The batch's first images; of a video, the middle frame."""
    comfy.model_management.throw_exception_if_processing_interrupted()
    images: Tensor = vae.decode(get_streams(samples)[0][:_MAX_IMAGE_COUNT])
    return images[:, images.shape[1] // 2].clone() if images.ndim == 5 else images


NODES = (DCWCompare,)
