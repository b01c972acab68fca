"""How the nodes respond to the LoRAs of a workflow that the real frontend queues."""

import json
import re

import pytest
from playwright.sync_api import expect

from devtools.browser import export_graph, load_workflow, run_workflow
from devtools.comfyui import ROOT
from devtools.server import substitute_tiny_models
from support.canvas import (
    assert_status,
    build_workflow,
    convert_to_subgraph,
    count_model_calls,
    restart_server,
    select_node,
    set_first_widget,
)

NEW_FIT, STORED_FIT = "a new calibration", "the calibration in auto/"


def test_auto_calibrate_calibrates_once_for_each_lora(server, page, create_lora_patch):
    build_workflow(page, [create_lora_patch("ink"), ["DCWAutoCalibrate", {}]], steps=4)
    node = select_node("DCWAutoCalibrate")
    assert count_model_calls(server, page) > 30
    assert_status(page, node, f"Corrected .*{NEW_FIT}.* Saved as auto/.*")
    set_first_widget(page, "CLIPTextEncode", "a fox")
    assert count_model_calls(server, page) == 4
    assert_status(page, node, f"Corrected .*{STORED_FIT}.*")
    restart_server(server, page)
    # The configuration is identified again, with one call on a small input for each step.
    assert count_model_calls(server, page) == 4 + 4
    assert_status(page, node, f"Corrected .*{STORED_FIT}.*")
    set_first_widget(page, "LoraLoaderModelOnly", "oil.safetensors")
    assert count_model_calls(server, page) > 30
    assert_status(page, node, f"Corrected .*{NEW_FIT}.*")


def test_each_wan_expert_calibrates_once_for_each_lora(server, page, create_lora_patch):
    load_workflow(page, json.loads((ROOT / "workflows/DCW 07 Wan 2.2.json").read_text()))
    prompt = substitute_tiny_models(export_graph(page)[1], 64)
    patch_ids = [key for key, node in prompt.items() if node["class_type"] == "DCWAccelerate"]
    for key in patch_ids:
        loader, lora_file = create_lora_patch("ink")
        lora = {**lora_file, "model": prompt[key]["inputs"]["model"], "strength_model": 1.0}
        prompt[f"{key}00"] = {"class_type": loader, "inputs": lora}
        inputs = {"model": [f"{key}00", 0], "strength": 1.0}
        prompt[key] = {"class_type": "DCWAutoCalibrate", "inputs": inputs}
    load_workflow(page, None)
    page.evaluate("prompt => app.loadApiJson(prompt, 'Wan')", prompt)
    statuses = page.locator(".dcw-status")
    # Older frontends attach a widget only once it has been visible.
    for key, x in zip(patch_ids, (300, 800), strict=True):
        page.evaluate(f"app.graph.getNodeById({key}).pos = app.clientPosToCanvasPos([{x}, 200])")
    calibration_calls = count_model_calls(server, page) - 20
    assert calibration_calls > 60
    expect(statuses).to_contain_text([NEW_FIT] * 2)
    set_first_widget(page, "CLIPTextEncode", "a fox")
    assert count_model_calls(server, page) == 20
    restart_server(server, page)
    assert count_model_calls(server, page) == 20 + 20
    expect(statuses).to_contain_text([STORED_FIT] * 2)
    assert len(set(re.findall(r"auto/\S+", " ".join(statuses.all_inner_texts())))) == 2
    set_first_widget(page, "LoraLoaderModelOnly", "oil.safetensors")
    assert count_model_calls(server, page) == 20 + calibration_calls / 2
    for text in (NEW_FIT, STORED_FIT):
        expect(statuses.filter(has_text=text)).to_have_count(1)


@pytest.mark.parametrize("in_subgraph", [False, True], ids=["root", "subgraph"])
@pytest.mark.parametrize("switch", [None, False, True])
def test_lightning_lora_is_detected_unless_it_is_switched_off(
    server, page, create_lora_patch, switch, in_subgraph
):
    switches = [] if switch is None else [["ComfySwitchNode", {"switch": switch}]]
    if switches and not server.get("/object_info/ComfySwitchNode").json():
        pytest.skip("This ComfyUI has no switch node.")
    build_workflow(
        page, [create_lora_patch("8step_Lightning"), *switches, ["DCWApply", {}]], steps=12
    )
    if in_subgraph:
        convert_to_subgraph(page, "KSampler")
    run_workflow(page)
    expected = "Corrected .*" if switch is False else r"Skipped: .*Lightning\.safetensors.*"
    assert_status(page, select_node("DCWApply"), expected)
