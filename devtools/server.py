"""A real ComfyUI server on loopback, with the package installed."""

import copy
import io
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import requests
import torch
from PIL import Image

from .comfyui import COMFYUI_DIRECTORY, ROOT, get_declared_defaults

TIMEOUT_SECONDS = 600
# A sampler grows to show them, which a layout has to allow for.
PREVIEW_ARGUMENTS = ("--preview-method", "latent2rgb")

# Each built-in loader, and the index of its first output among DevTinyLoader's.
LOADER_OUTPUTS = {
    "CheckpointLoaderSimple": 0,
    "UNETLoader": 0,
    "CLIPLoader": 1,
    "DualCLIPLoader": 1,
    "VAELoader": 2,
}
# The prefix of a model's file name, and the tiny architecture that is substituted for it.
_SUBSTITUTES = {
    "v1-5": "SD15",
    "sd_xl": "SDXL",
    "flux1": "Flux",
    "flux2": "Flux2",
    "qwen": "QwenImage",
    "z_image": "ZImage",
    "wan": "WAN21_T2V",
}


class Graph(dict[str, Any]):
    """A workflow in the API's format."""

    def add(self, class_type: str, **inputs: Any) -> list[Any]:
        """Add a node, and return the link to its first output."""
        key = str(len(self) + 1)
        self[key] = {"class_type": class_type, "inputs": inputs}
        return [key, 0]


def build_tiny_graph(
    architecture: str, size: int = 64, steps: int = 4
) -> tuple[Graph, dict[str, Any]]:
    """A graph around a tiny model, and values for a sampling node's inputs, by name."""
    graph = Graph()
    model = graph.add("DevTinyLoader", architecture=architecture)
    prompt = graph.add("CLIPTextEncode", clip=[model[0], 1], text="a fox")
    sigmas = graph.add("BasicScheduler", model=model, scheduler="simple", steps=steps, denoise=1)
    return graph, {
        "model": model,
        "vae": [model[0], 2],
        "positive": prompt,
        "negative": prompt,
        "guider": graph.add("BasicGuider", model=model, conditioning=prompt),
        "sampler": graph.add("KSamplerSelect", sampler_name="euler"),
        "sigmas": sigmas,
        "latent_image": graph.add("EmptyLatentImage", width=size, height=size, batch_size=1),
        "steps": steps,
    }


def substitute_tiny_models(prompt: dict[str, Any], size: int = 128) -> dict[str, Any]:
    """A workflow that names real models, made small enough to run without them."""
    substituted = copy.deepcopy(prompt)
    file_names = [name for node in prompt.values() if (name := _get_model_file(node))]
    (architecture,) = {
        substitute
        for prefix, substitute in _SUBSTITUTES.items()
        if file_names[0].startswith(prefix)
    }
    for node in substituted.values():
        for name, value in node["inputs"].items():
            if isinstance(value, list):
                value[1] += LOADER_OUTPUTS.get(prompt[value[0]]["class_type"], 0)
            node["inputs"][name] = {"width": size, "height": size, "length": 5}.get(name, value)
        if node["class_type"] in LOADER_OUTPUTS:
            inputs = {"architecture": architecture, "unet_name": _get_model_file(node)}
            node.update(class_type="DevTinyLoader", inputs=inputs)
    return substituted


def _get_model_file(node: dict[str, Any]) -> str:
    return str(node["inputs"].get("ckpt_name") or node["inputs"].get("unet_name", ""))


class Server:
    def __init__(self, url: str, base_directory: Path, command: list[str]) -> None:
        self.url, self.base_directory, self._command = url, base_directory, command

    def start(self) -> None:
        with (self.base_directory / "server.log").open("wb") as log:
            self.process = subprocess.Popen(
                self._command, cwd=self.base_directory, stdout=log, stderr=log
            )
        self.wait_until(lambda: "To see the GUI" in self.log)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    @property
    def model_calls(self) -> list[str]:
        """For each call of a tiny model, over all restarts, its loader's `unet_name`."""
        call_log = self.base_directory / "model_calls"
        return call_log.read_text().splitlines() if call_log.exists() else []

    @contextmanager
    def pause_at_call(self, call_number: int) -> Iterator[Callable[[], bool]]:
        """Block that tiny-model call from now, counted from 1. Yields whether it was reached."""
        total = len(self.model_calls) + call_number
        pause_file = self.base_directory / f"pause_at_call_{total}"
        pause_file.touch()
        try:
            yield lambda: len(self.model_calls) == total
        finally:
            pause_file.unlink()

    @property
    def log(self) -> str:
        return (self.base_directory / "server.log").read_text(encoding="utf-8")

    def get(self, path: str, **query: str) -> requests.Response:
        response = requests.get(self.url + path, query, timeout=TIMEOUT_SECONDS)
        response.raise_for_status()
        return response

    def post(self, path: str, body: Any = None) -> requests.Response:
        return requests.post(self.url + path, json=body, timeout=TIMEOUT_SECONDS)

    def get_node_info(self, node_id: str) -> dict[str, Any]:
        return dict(self.get(f"/object_info/{node_id}").json()[node_id])

    def add_with_defaults(self, graph: Graph, node_id: str, values: dict[str, Any]) -> str:
        """Add a node, with `values` for its required inputs or else defaults. Returns its id."""
        declared = self.get_node_info(node_id)["input"]
        inputs = {name: value for name, value in values.items() if name in declared["required"]}
        return str(graph.add(node_id, **{**get_declared_defaults(declared), **inputs})[0])

    def queue_prompt(self, graph: dict[str, Any], **extra: Any) -> str:
        response = self.post("/prompt", {"prompt": graph, "extra_data": extra}).json()
        if response.get("error") or response["node_errors"]:
            raise RuntimeError(f"The server rejected the workflow: {response}")
        return str(response["prompt_id"])

    def wait_for_history(self, prompt_id: str) -> dict[str, Any]:
        """The run's history, however it ended."""
        return dict(self.wait_until(lambda: self.get(f"/history/{prompt_id}").json())[prompt_id])

    def run_prompt(self, graph: dict[str, Any], **extra: Any) -> dict[str, Any]:
        """Each output node's result, by id."""
        history = self.wait_for_history(self.queue_prompt(graph, **extra))
        if history["status"]["status_str"] != "success":
            details = history["status"]["messages"][-1][1]
            raise RuntimeError(f"{details['node_type']}: {details.get('exception_message')}")
        return dict(history["outputs"])

    def get_images(self, output: dict[str, Any]) -> list[Image.Image]:
        return [Image.open(io.BytesIO(self.get("/view", **f).content)) for f in output["images"]]

    def wait_until[Result](self, condition: Callable[[], Result]) -> Result:
        """Poll `condition` until its result is truthy, and return that result."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline and self.process.poll() is None:
            if result := condition():
                return result
            time.sleep(0.05)
        raise RuntimeError(f"ComfyUI exited or exceeded {TIMEOUT_SECONDS} s:\n{self.log[-3000:]}")


@contextmanager
def serve(
    package: Path = ROOT, python: str = sys.executable, arguments: Sequence[str] = ()
) -> Iterator[Server]:
    """FRONTEND_PATH may name the `static` directory of another comfyui-frontend-package."""
    with tempfile.TemporaryDirectory() as name:
        base_directory = Path(name)
        (base_directory / "custom_nodes").mkdir()
        (base_directory / "custom_nodes/dcw-sampling").symlink_to(package)
        (base_directory / "custom_nodes/dcw-devtools").symlink_to(ROOT / "devtools")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        command = [python, str(COMFYUI_DIRECTORY / "main.py"), "--disable-api-nodes"]
        command += [] if torch.cuda.is_available() else ["--cpu"]
        command += ["--listen", "127.0.0.1", "--port", str(port), "--base-directory", name]
        command += ["--database-url", "sqlite:///:memory:", *arguments]
        if frontend := os.environ.get("FRONTEND_PATH"):
            command += ["--front-end-root", str(Path(frontend).resolve())]
        server = Server(f"http://127.0.0.1:{port}", base_directory, command)
        try:
            server.start()
            yield server
        finally:
            server.stop()
