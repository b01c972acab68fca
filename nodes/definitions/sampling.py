"""The nodes that switch the correction on."""

from typing import Any

import nodes as comfy_nodes
from comfy_api.latest import io

from ..runtime.acceleration import AccelerationHandler
from ..status import Status
from . import inputs
from .inputs import CATEGORY, create_status_fields, validate_sockets


class DCWAccelerate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DCWAccelerate",
            display_name="DCW Accelerate",
            category=CATEGORY,
            description="Makes sampling faster: it takes fewer of your steps, and corrects each. "
            "Put it before the sampler's model input, and keep your sampler and steps as they are.",
            inputs=[
                io.Model.Input("model", tooltip="The model to accelerate."),
                inputs.create_speedup_input(
                    "2 takes half of your steps, and 4 a quarter. 1 corrects all of them.",
                    default=2.0,
                ),
                inputs.MODEL_KIND,
            ],
            outputs=[io.Model.Output(tooltip="The model, accelerated in any sampler node.")],
            **create_status_fields(),
        )

    @classmethod
    @validate_sockets
    def execute(cls, model: Any, **options: Any) -> Any:
        handler = AccelerationHandler(status=Status.from_node(cls), **options)
        return io.NodeOutput(handler.patch_model(model))


class DCWApply(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DCWApply",
            display_name="DCW Apply",
            category=CATEGORY,
            description="Gives a better image from the same steps. Put it between the model and "
            "any sampler. It adds no model calls. To save time, use DCW Accelerate.",
            inputs=[
                io.Model.Input("model", tooltip="The model to correct."),
                *inputs.CORRECTION_INPUTS,
            ],
            outputs=[io.Model.Output(tooltip="The model, corrected in any sampler node.")],
            **create_status_fields(),
        )

    @classmethod
    @validate_sockets
    def execute(cls, model: Any, **options: Any) -> Any:
        return io.NodeOutput(inputs.create_handler(cls, **options).patch_model(model))


class DCWSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DCWSampler",
            display_name="DCW Sampler",
            category=CATEGORY,
            description="Adds the DCW correction to any sampler, for SamplerCustom and "
            "SamplerCustomAdvanced. It overrides a DCW Apply on the model.",
            inputs=[
                io.Sampler.Input("sampler", tooltip="The sampler to correct."),
                *inputs.CORRECTION_INPUTS,
            ],
            outputs=[io.Sampler.Output(tooltip="The sampler, with a correction after each step.")],
            **create_status_fields(),
        )

    @classmethod
    @validate_sockets
    def execute(cls, sampler: Any, **options: Any) -> Any:
        return io.NodeOutput(inputs.create_handler(cls, **options).wrap_sampler(sampler))


class DCWKSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DCWKSampler",
            display_name="DCW KSampler",
            category=CATEGORY,
            description="The built-in KSampler with the DCW correction built in.",
            inputs=_get_ksampler_inputs(comfy_nodes.KSampler),
            outputs=[io.Latent.Output(tooltip="The denoised latent.")],
            **create_status_fields(),
        )

    @classmethod
    @validate_sockets
    def execute(cls, **values: Any) -> Any:
        return _execute_builtin(cls, comfy_nodes.KSampler, **values)


class DCWKSamplerAdvanced(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DCWKSamplerAdvanced",
            display_name="DCW KSampler (Advanced)",
            category=CATEGORY,
            description="The built-in KSampler (Advanced) with the DCW correction built in. Each "
            "stage of a split run is corrected for its own steps.",
            inputs=_get_ksampler_inputs(comfy_nodes.KSamplerAdvanced),
            outputs=[io.Latent.Output(tooltip="The latent after the last step.")],
            **create_status_fields(),
        )

    @classmethod
    @validate_sockets
    def execute(cls, **values: Any) -> Any:
        return _execute_builtin(cls, comfy_nodes.KSamplerAdvanced, **values)


def _execute_builtin(node: Any, builtin_node: Any, model: Any, **values: Any) -> Any:
    options = {i.id: values.pop(i.id) for i in inputs.CORRECTION_INPUTS if i.id in values}
    model = inputs.create_handler(node, **options).patch_model(model)
    return io.NodeOutput(*getattr(builtin_node(), builtin_node.FUNCTION)(model=model, **values))


_SEED = "Picks the noise; any number will do. The same seed gives the same image."
_TOOLTIPS = {
    "model": "The model to sample with.",
    "positive": "What the image should show.",
    "negative": "What the image should not show.",
    "latent_image": "The latent to start from.",
    "seed": _SEED,
    "noise_seed": _SEED,
    "steps": "Steps in the whole run. Start from half of what you use without DCW.",
    "cfg": "Guidance. 1 is none; 3 to 8 suits SD and SDXL, and FLUX takes 1.",
    "sampler_name": "Most deterministic samplers give the same image. heun and others are skipped.",
    "scheduler": "How the steps are spaced. Any works; simple and karras are the usual ones.",
    "denoise": "1 makes a new image; 0.3 to 0.8 reworks the input; 0 leaves it as it is.",
    "add_noise": "enable for a whole run or its first stage, disable for a later stage.",
    "start_at_step": "0 starts at the beginning. A later stage starts where the last one ended.",
    "end_at_step": "10000 runs to the end. A first stage ends between 1 and steps.",
    "return_with_leftover_noise": "disable for a finished image, enable if a stage follows.",
}


def _get_ksampler_inputs(builtin_node: Any) -> list[Any]:
    """ComfyUI's own inputs, so that ranges and other packages' samplers carry over, then ours."""
    builtin_inputs = []
    for name, (kind, *rest) in builtin_node.INPUT_TYPES()["required"].items():
        options = rest[0] if rest else {}
        tooltip = _TOOLTIPS.get(name, options.get("tooltip"))
        widget_keys = ("default", "min", "max", "step", "round", "control_after_generate")
        widget_options = {key: options[key] for key in widget_keys if key in options}
        if isinstance(kind, list):
            builtin_inputs.append(io.Combo.Input(name, options=kind, tooltip=tooltip))
        else:
            socket = {"INT": io.Int, "FLOAT": io.Float}.get(kind) or io.Custom(kind)
            builtin_inputs.append(socket.Input(name, tooltip=tooltip, **widget_options))
    return [*builtin_inputs, *inputs.CORRECTION_INPUTS]


NODES = (DCWAccelerate, DCWApply, DCWSampler, DCWKSampler, DCWKSamplerAdvanced)
