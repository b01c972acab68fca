"""The templates in the real frontend, with tiny models in place of the ones that they name."""

import base64
import json
import re
from collections import Counter

import pytest
from playwright.sync_api import expect

from devtools.browser import (
    RENDERERS,
    export_graph,
    find_overlaps,
    get_node_boxes,
    load_workflow,
    run_workflow,
    wait_for_layout,
)
from devtools.comfyui import ROOT
from devtools.server import LOADER_OUTPUTS, substitute_tiny_models
from support.canvas import locate_statuses

RELEASE_0_2_PATHS = sorted(ROOT.glob("tests/fixtures/workflows_0.2.0/*.json"))
NAMES = sorted(path.stem for path in (ROOT / "workflows").glob("*.json"))


def fetch_template(server, name):
    return server.get(f"/api/workflow_templates/dcw-sampling/{name}.json").json()


@pytest.mark.parametrize("name", NAMES)
def test_template_has_a_thumbnail_a_note_fixed_seeds_and_a_hint_for_each_model(server, name):
    assert server.get(f"/api/workflow_templates/dcw-sampling/{name}.jpg").content
    nodes = fetch_template(server, name)["nodes"]
    assert any(node["type"] == "MarkdownNote" for node in nodes)
    assert not any("randomize" in node.get("widgets_values", []) for node in nodes)
    loaders = [node for node in nodes if node["type"] in LOADER_OUTPUTS]
    assert loaders
    for loader in loaders:
        hints = loader["properties"]["models"]
        files = [value for value in loader["widgets_values"] if value.endswith(".safetensors")]
        assert files
        assert [hint["name"] for hint in hints] == files
        for hint in hints:
            assert hint["url"].endswith(f"/{hint['name']}")
            directory = server.base_directory / "models" / hint["directory"]
            directory.mkdir(parents=True, exist_ok=True)
            (directory / hint["name"]).touch()
            assert hint["name"] in json.dumps(server.get_node_info(loader["type"]))


def test_every_node_is_in_a_template(server):
    node_ids = {name for name in server.get("/object_info").json() if name.startswith("DCW")}
    used_ids = {node["type"] for name in NAMES for node in fetch_template(server, name)["nodes"]}
    assert node_ids
    assert node_ids - used_ids == set()


def assert_all_nodes_visible(page):
    boxes = get_node_boxes(page)
    assert boxes
    for node_id, (left, top, right, bottom) in boxes.items():
        assert 0 < left < right < page.viewport_size["width"], node_id
        assert 0 < top < bottom < page.viewport_size["height"], node_id
    assert find_overlaps(page) == []


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("renderer", RENDERERS)
def test_template_is_fully_visible_before_and_after_it_runs(server, page, renderer, name):
    workflow = fetch_template(server, name)
    load_workflow(page, workflow, renderer)
    assert page.get_by_text("Invalid workflow").count() == 0
    # Below 0.57 the frontend stops drawing text.
    assert page.evaluate("app.canvas.ds.scale") > 0.6
    assert_all_nodes_visible(page)
    # Another size for each renderer, or the second would get a cached run with no previews.
    side = 64 + 32 * RENDERERS.index(renderer)
    run_workflow(page, substitute_tiny_models(export_graph(page)[1], side))
    statuses = locate_statuses(page)
    linked_ids = {link[end] for link in workflow["links"] for end in (1, 3)}
    dcw_ids = {node["id"] for node in workflow["nodes"] if node["type"].startswith("DCW")}
    assert dcw_ids & linked_ids
    expect(statuses).to_have_count(len(dcw_ids & linked_ids))
    wait_for_layout(page)
    assert not re.search("Skipped|Not used", " ".join(statuses.all_inner_texts()))
    assert_all_nodes_visible(page)


def test_wan_template_runs_both_experts_with_half_the_model_calls(server, page):
    def count_calls_by_expert():
        previous_count = len(server.model_calls)
        run_workflow(page, substitute_tiny_models(export_graph(page)[1], 48))
        file_names = server.model_calls[previous_count:]
        return Counter(re.search("(high|low)_noise", name)[1] for name in file_names)

    load_workflow(page, fetch_template(server, "DCW 07 Wan 2.2"))
    assert count_calls_by_expert() == {"high": 5, "low": 5}
    expect(locate_statuses(page)).to_contain_text(["5 of 10 steps, corrected"] * 2)
    page.evaluate("for (const node of app.graph.findNodesByType('DCWAccelerate')) node.mode = 4")
    assert count_calls_by_expert() == {"high": 10, "low": 10}


def test_saved_png_restores_its_workflow(server, page):
    load_workflow(page, fetch_template(server, NAMES[0]))
    saved, prompt = export_graph(page)
    (key,) = (key for key, node in prompt.items() if node["class_type"] == "SaveImage")
    output = server.run_prompt(substitute_tiny_models(prompt), extra_pnginfo={"workflow": saved})[
        key
    ]
    png = base64.b64encode(server.get("/view", **output["images"][0]).content).decode()
    load_workflow(page, None)
    page.evaluate(
        """png => app.handleFile(new File(
            [Uint8Array.from(atob(png), c => c.charCodeAt(0))], "a.png", {type: "image/png"}))""",
        png,
    )
    assert export_graph(page)[1] == prompt


def test_template_browser_lists_every_template(page):
    assert NAMES
    page.evaluate("void app.extensionManager.command.execute('Comfy.BrowseTemplates')")
    page.get_by_role("dialog").get_by_text("dcw-sampling").first.click()
    for name in NAMES:
        page.get_by_role("dialog").get_by_text(name).first.wait_for(state="attached")
    page.keyboard.press("Escape")


def test_templates_of_release_0_1_still_run(server):
    """In their order, since the ninth loads the schedule that the eighth saves."""
    paths = sorted((ROOT / "tests/fixtures/workflows").glob("*.json"))
    assert len(paths) == 11
    for path in paths:
        assert server.run_prompt(substitute_tiny_models(json.loads(path.read_text()), 64)), (
            path.stem
        )


@pytest.mark.parametrize("path", RELEASE_0_2_PATHS, ids=lambda path: path.stem)
def test_workflow_of_release_0_2_opens_with_its_values_and_links_and_runs(server, page, path):
    saved = json.loads(path.read_text(encoding="utf-8"))
    load_workflow(page, saved)
    opened, prompt = export_graph(page)
    assert len(opened["links"]) == len(saved["links"])
    opened_values = {node["id"]: node.get("widgets_values") for node in opened["nodes"]}
    saved_values = {n["id"]: n["widgets_values"] for n in saved["nodes"] if "DCW" in n["type"]}
    assert saved_values
    for node_id, values in saved_values.items():
        assert opened_values[node_id][: len(values)] == values
    assert server.run_prompt(substitute_tiny_models(prompt, 64))
