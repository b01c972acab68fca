"""The package in a real server on loopback."""

import json

import numpy as np
import pytest
from PIL import Image

from devtools import demo
from devtools.comfyui import ROOT
from devtools.server import build_tiny_graph

PINNED = json.loads((ROOT / "tests/fixtures/nodes_v1.json").read_text())


@pytest.fixture(scope="module")
def node_info(server):
    return {k: v for k, v in server.get("/object_info").json().items() if k.startswith("DCW")}


def get_inputs(node):
    names = [name for group in node["input_order"].values() for name in group]
    specs = {**node["input"]["required"], **node["input"].get("optional", {})}
    return {name: specs[name] for name in names if name in specs}


@pytest.mark.parametrize("node_id", PINNED)
def test_node_schemas_are_compatible_with_saved_workflows(node_info, node_id):
    """Workflows store ids, positions and combo values. Only optional inputs may be appended."""
    pinned, inputs = PINNED[node_id], get_inputs(node_info[node_id])
    assert list(inputs)[: len(pinned["inputs"])] == pinned["inputs"]
    assert set(node_info[node_id]["input"]["required"]) <= set(pinned["inputs"])
    assert node_info[node_id]["output"][: len(pinned["outputs"])] == pinned["outputs"]
    for name, values in pinned["combos"].items():
        assert set(values.split()) <= set(inputs[name][1]["options"])


def test_every_node_is_pinned_searchable_and_documented(server, node_info):
    assert set(node_info) == set(PINNED)
    for node_id, node in node_info.items():
        assert node["display_name"].startswith("DCW")
        assert node["description"]
        page = server.get(f"/extensions/dcw-sampling/docs/{node_id}.md").content.decode()
        assert get_inputs(node), node_id
        for name, (_, options) in get_inputs(node).items():
            assert options["tooltip"], (node_id, name)
            assert f"`{name}`" in page, (node_id, name)


@pytest.mark.parametrize("built_in", ["KSampler", "KSamplerAdvanced"])
def test_ksamplers_have_the_built_in_inputs(server, node_info, built_in):
    built_in_inputs = get_inputs(server.get_node_info(built_in))
    dcw_inputs = get_inputs(node_info[f"DCW{built_in}"])
    assert list(dcw_inputs) == [*built_in_inputs, "strength", "schedule", "model_kind"]
    assert dcw_inputs["sampler_name"][1]["options"] == built_in_inputs["sampler_name"][0]
    assert dcw_inputs["steps"][1]["max"] == built_in_inputs["steps"][1]["max"]


def test_demo_accelerated_run_is_closer_to_the_full_run_than_its_baseline(server, tmp_path):
    variants = demo.sample_variants(server, image_count=9)
    full, accelerated, baseline = variants.values()
    assert (accelerated - full).norm() < (baseline - full).norm()
    assert "DCW: 5 of 20 steps, corrected" in server.log
    demo.save_contact_sheet(variants, tmp_path / "demo.png")
    assert min(Image.open(tmp_path / "demo.png").size) > 400


@pytest.mark.parametrize("architecture", ["SD15", "Flux"])
@pytest.mark.parametrize(
    "node_id", ["DCWSchedulePlot", "DCWBiasProbe", "DCWCompare", "DCWNoiseSchedule", "DCWCalibrate"]
)
def test_plot_nodes_output_a_preview_image(server, node_id, architecture):
    graph, values = build_tiny_graph(architecture)
    key = server.add_with_defaults(graph, node_id, values)
    (image,) = server.get_images(server.run_prompt(graph)[key])
    assert min(image.size) > 400
    assert np.array(image).std() > 10


def test_cancel_stops_a_calibration_and_the_next_run_succeeds(server):
    graph, values = build_tiny_graph("SD15", steps=20)
    server.add_with_defaults(graph, "DCWCalibrate", values)
    with server.pause_at_call(5) as is_paused:
        prompt_id = server.queue_prompt(graph)
        server.wait_until(is_paused)
        server.post("/interrupt")
        last_event, _ = server.wait_for_history(prompt_id)["status"]["messages"][-1]
    assert last_event == "execution_interrupted"
    graph, values = build_tiny_graph("SD15", steps=3)
    assert server.add_with_defaults(graph, "DCWCompare", values) in server.run_prompt(graph)


def test_invalid_value_fails_the_prompt_with_its_message(server):
    graph, values = build_tiny_graph("SD15")
    server.add_with_defaults(graph, "DCWSchedulePlot", {**values, "strength": "nan"})
    with pytest.raises(RuntimeError, match="strength must be a finite number"):
        server.run_prompt(graph)
