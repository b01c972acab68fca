"""Time each node through a real server, and each library function directly, small and large."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from dcw_core import DEFAULT, Conditions, Schedule, Table, correct, split_bands, storage
from devtools.comfyui import ROOT
from devtools.server import Server, build_tiny_graph, serve

from .tables import print_header, print_row
from .timing import describe_hardware, time_repeated

# Image size in pixels, and steps.
SIZES = {"small": (72, 4), "large": (520, 24)}
_LOAD_SCRIPT = "from devtools import comfyui; print(comfyui.load_package(comfyui.ROOT))"


def create_table(steps: int) -> Table:
    times = tuple(1 - step / (steps + 1) for step in range(steps + 1))
    rows = ((0.00123,) * 4,) * steps
    return Table(levels=3, sampler_name="euler", times=times, lambdas=rows, mu1=rows, mu2=rows)


def time_library(shape: tuple[int, ...], steps: int, directory: Path) -> dict[str, float]:
    x, denoised = torch.randn(shape), torch.randn(shape)
    table, conditions = create_table(steps), Conditions(sigma_max=1.0, flow=True)
    text, path = storage.to_text(table), storage.save(table, directory, "read")

    def create_corrector(schedule: Schedule) -> object:
        return schedule.corrector(table.times, conditions)

    functions: dict[str, Callable[[], object]] = {
        "correct": partial(correct, x, denoised, 0.05, 0.01),
        "correct, 3 levels": partial(correct, x, denoised, 0.05, [0.01, 0.02, 0.03]),
        "correct, fp16": partial(correct, x.half(), denoised.half(), 0.05, 0.01),
        "correct, sym8": partial(correct, x, denoised, 0.05, 0.01, wavelet="sym8"),
        "split_bands, 3 levels": partial(split_bands, x, 3),
        "the default's corrector, cached": partial(create_corrector, DEFAULT),
        "a table's corrector": partial(create_corrector, table),
        "storage.to_text": partial(storage.to_text, table),
        "storage.from_text": partial(storage.from_text, text),
        "storage.save": lambda: storage.save(table, directory, "written").unlink(),
        "storage.load": partial(storage.load, path),
    }
    return time_repeated(functions)


def time_node(server: Server, node_id: str, size: int, steps: int) -> float:
    """The server's execution time for one node with cached inputs, in seconds."""
    graph, inputs = build_tiny_graph("SD15", size, steps)
    inputs["table"] = storage.to_text(create_table(steps))
    if node_id == "DCWSaveSchedule":
        inputs["schedule"] = graph.add("DCWScheduleTable", table=inputs["table"])
    key = server.add_with_defaults(graph, node_id, inputs)
    graph[key]["inputs"]["model_kind"] = "ordinary"
    if node_id in ("DCWAccelerate", "DCWApply", "DCWAutoCalibrate"):  # These run in a sampler.
        key = server.add_with_defaults(graph, "KSampler", inputs | {"model": [key, 0]})
    if not server.get_node_info(graph[key]["class_type"])["output_node"]:
        graph.add("DevSink", value=[key, 0])
    times = []
    for _ in range(2 if node_id == "DCWCalibrate" else 4):
        # An input that no node reads still changes the node's cache key.
        graph[key]["inputs"]["nonce"] = time.perf_counter()
        events = dict(server.wait_for_history(server.queue_prompt(graph))["status"]["messages"])
        times.append(
            events["execution_success"]["timestamp"] - events["execution_start"]["timestamp"]
        )
    return float(statistics.median(times[1:])) / 1000


def print_times(title: str, small: dict[str, float], large: dict[str, float]) -> None:
    print_header(title, "Small, ms", "Large, ms")
    for name in small:
        print_row(name, f"{1000 * small[name]:,.4g}", f"{1000 * large[name]:,.4g}")


def main() -> None:
    print(describe_hardware())
    with tempfile.TemporaryDirectory() as directory, torch.inference_mode():
        inputs = (((1, 4, 37, 52), 5), ((1, 48, 31, 44, 80), 1000))
        print_times(
            "Function", *(time_library(shape, steps, Path(directory)) for shape, steps in inputs)
        )
    with serve() as server:
        node_ids = [name for name in server.get("/object_info").json() if name.startswith("DCW")]
        names = ["KSampler", *node_ids]
        print_times(
            "Node",
            *({name: time_node(server, name, *size) for name in names} for size in SIZES.values()),
        )
    loads = [
        float(subprocess.check_output([sys.executable, "-c", _LOAD_SCRIPT], cwd=ROOT))
        for _ in range(3)
    ]
    print(f"\nLoading the package: {1000 * statistics.median(loads):.0f} ms")


if __name__ == "__main__":
    main()
