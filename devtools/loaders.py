"""Model loaders and other test nodes, for the demo's and the tests' server."""

import time
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
from comfy_api.latest import ComfyExtension, io

from .comfyui import import_loaded_module
from .denoisers import create_conditioning
from .tiny_models import ARCHITECTURES, StubClip, StubVae, create_tiny_model


class CifarLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        outputs = [io.Model.Output(), io.Conditioning.Output()]
        return io.Schema(node_id="DevCifarLoader", category="_for_testing", outputs=outputs)

    @classmethod
    def execute(cls) -> Any:
        from .cifar import load_cifar_model

        return io.NodeOutput(load_cifar_model(), create_conditioning())


class TinyLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DevTinyLoader",
            category="_for_testing",
            inputs=[
                io.Combo.Input("architecture", options=list(ARCHITECTURES)),
                io.String.Input("unet_name", optional=True, tooltip="The file that this replaces."),
            ],
            outputs=[io.Model.Output(), io.Clip.Output(), io.Vae.Output()],
        )

    @classmethod
    def execute(cls, architecture: str, unet_name: str = "") -> Any:
        model = create_tiny_model(architecture)
        model.model.diffusion_model.register_forward_pre_hook(lambda *_: _record_call(unet_name))
        return io.NodeOutput(model, StubClip(), StubVae())


def _record_call(unet_name: str) -> None:
    """The server's half of `Server.model_calls` and `Server.pause_at_call`."""
    call_log = Path(folder_paths.base_path, "model_calls")
    with call_log.open("a") as file:
        print(unet_name, file=file)
    pause_file = call_log.with_name(f"pause_at_call_{len(call_log.read_text().splitlines())}")
    while pause_file.exists():
        comfy.model_management.throw_exception_if_processing_interrupted()
        time.sleep(0.05)


class Sink(io.ComfyNode):
    """An output node, which makes the server execute a node without UI output."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [io.AnyType.Input("value")]
        return io.Schema(
            node_id="DevSink", category="_for_testing", inputs=inputs, is_output_node=True
        )

    @classmethod
    def execute(cls, value: Any) -> Any:
        return io.NodeOutput()


class Range(io.ComfyNode):
    """A list of integers, which makes the next node run once for each, as a detailer samples."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DevRange",
            category="_for_testing",
            inputs=[io.Int.Input("count")],
            outputs=[io.Int.Output(is_output_list=True)],
        )

    @classmethod
    def execute(cls, count: int) -> Any:
        return io.NodeOutput(list(range(count)))


class Reporter(io.ComfyNode):
    """Patches a model to report `text` on this node at each run, with its `{seed}`."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DevDCWReporter",
            category="_for_testing",
            inputs=[io.Model.Input("model"), io.String.Input("text")],
            outputs=[io.Model.Output()],
            hidden=[io.Hidden.unique_id],
            not_idempotent=True,
        )

    @classmethod
    def execute(cls, model: Any, text: str) -> Any:
        status = import_loaded_module("nodes.status").Status.from_node(cls)

        def report_and_sample(sample: Any, *args: Any, **kwargs: Any) -> Any:
            status.report(text.format(seed=args[7]))
            return sample(*args, **kwargs)

        model = model.clone()
        model.add_wrapper("outer_sample", report_and_sample)
        return io.NodeOutput(model)


class LoaderExtension(ComfyExtension):
    async def get_node_list(self) -> list[type]:
        return [CifarLoader, TinyLoader, Sink, Range, Reporter]
