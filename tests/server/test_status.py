"""The display, placement and invalidation of a node's status in the real frontend."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from devtools.browser import (
    RENDERERS,
    export_graph,
    load_workflow,
    reload_frontend,
    run_workflow,
    wait_for_layout,
)
from support.canvas import (
    assert_status,
    build_workflow,
    change_seed,
    convert_to_subgraph,
    count_model_calls,
    locate_statuses,
    select_node,
    set_first_widget,
)

# Text that HTML or Markdown would alter, long enough to wrap.
TEXT = "<lora:a_b_c> *x* & [[a|b]] www.example `1`\n# " + "a second line " * 12 + "ends here"
PATTERN = re.escape(TEXT)
STOPPED = r"The run stopped before it finished\."
REPORTER = select_node("DevDCWReporter")
ACTIVE_TAB = "app.extensionManager.workflow.activeWorkflow"


@pytest.fixture(params=RENDERERS)
def canvas(page, request):
    build_workflow(page, [["DevDCWReporter", {"text": TEXT}]], steps=2, renderer=request.param)
    return page


def execute_command(page, name):
    page.evaluate("name => app.extensionManager.command.execute(name)", name)
    wait_for_layout(page)


def wait_for_empty_queue(server, page):
    server.wait_until(lambda: not server.get("/prompt").json()["exec_info"]["queue_remaining"])
    wait_for_layout(page)


def cancel_at_call(server, page, call_number, expected_text):
    with server.pause_at_call(call_number) as is_paused:
        page.evaluate("app.queuePrompt(0)")
        server.wait_until(is_paused)
        expect(locate_statuses(page)).to_contain_text(expected_text)
        execute_command(page, "Comfy.Interrupt")
        wait_for_empty_queue(server, page)


def test_status_is_shown_in_full_and_is_neither_saved_nor_queued(canvas):
    canvas.evaluate(f"text => {REPORTER}.widgets[0].callback?.(text)", TEXT)  # As typing would.
    run_workflow(canvas)
    assert_status(canvas, REPORTER, PATTERN, max_gap=80)
    # Saved or queued, it would become the value of the next input that the node gains.
    workflow, prompt = export_graph(canvas)
    (saved,) = (node for node in workflow["nodes"] if node["type"] == "DevDCWReporter")
    assert saved["widgets_values"] == [TEXT]
    assert set(prompt[str(saved["id"])]["inputs"]) == {"model", "text"}


def test_status_is_shown_on_a_closed_subgraph_and_inside_it(canvas):
    convert_to_subgraph(canvas, "DevDCWReporter")
    subgraph_node = "app.graph.nodes.find(node => node.subgraph)"
    run_workflow(canvas)
    assert_status(canvas, subgraph_node, PATTERN)
    canvas.evaluate(f"app.canvas.openSubgraph({subgraph_node}.subgraph, {subgraph_node})")
    wait_for_layout(canvas)
    assert_status(canvas, f"{subgraph_node}.subgraph.nodes[0]", PATTERN)


@pytest.mark.parametrize("renderer", RENDERERS)
def test_apply_reports_its_correction_and_then_that_it_is_off(page, renderer):
    build_workflow(page, [["DCWApply", {}]], renderer=renderer)
    run_workflow(page)
    assert_status(page, select_node("DCWApply"), r"Corrected . of 6 steps of euler .*%\.")
    set_first_widget(page, "DCWApply", 0)
    run_workflow(page)
    assert_status(page, select_node("DCWApply"), r"Off: strength is 0\.")


def test_status_is_shown_only_in_the_tab_that_queued_the_prompt(server, canvas):
    """The other tab is a copy, like one opened from a saved PNG, so it has the same node ids."""
    first_tab = canvas.evaluate_handle(ACTIVE_TAB)
    with server.pause_at_call(1) as is_paused:
        canvas.evaluate("app.queuePrompt(0)")
        server.wait_until(is_paused)
        canvas.evaluate("app.loadGraphData(app.graph.serialize(), true, true, 'copy')")
    wait_for_empty_queue(server, canvas)
    assert canvas.evaluate(f"tab => tab !== {ACTIVE_TAB} && !!{REPORTER}", first_tab)
    expect(locate_statuses(canvas)).to_have_count(0)
    canvas.locator(".workflow-tab").filter(
        has_text=first_tab.evaluate("t => t.filename")
    ).last.click()
    assert_status(canvas, REPORTER, PATTERN)


def test_cancelled_run_replaces_the_earlier_status(server, page):
    build_workflow(page, [["DCWApply", {}]])
    run_workflow(page)
    assert_status(page, select_node("DCWApply"), "Corrected .*")
    change_seed(page)
    with server.pause_at_call(3) as is_paused:
        page.evaluate("app.queuePrompt(0)")
        server.wait_until(is_paused)
        execute_command(page, "Comfy.Interrupt")
        wait_for_empty_queue(server, page)
    expect(locate_statuses(page).filter(has_text="Corrected")).to_have_count(0)


def test_cancelling_the_last_pass_of_a_calibration_ends_its_progress_text(server, page):
    build_workflow(page, [["DCWAutoCalibrate", {}]], steps=3)
    call_count = count_model_calls(server, page)
    # Without the fit and the cache, the same prompt makes the same calls again.
    shutil.rmtree(server.base_directory / "models/dcw/auto")
    server.post("/free", {"free_memory": True})
    cancel_at_call(server, page, call_count - 1, "Calibrating")
    assert_status(page, select_node("DCWAutoCalibrate"), STOPPED)


def test_run_that_does_not_use_the_node_clears_its_status(server, canvas):
    """A second output keeps the node in the prompt, and cached."""
    sink = "app.graph.nodes.at(-1)"
    canvas.evaluate(
        f"app.graph.add(LiteGraph.createNode('DevSink')); void {REPORTER}.connect(0, {sink}, 0)"
    )
    run_workflow(canvas)
    assert_status(canvas, REPORTER, PATTERN)
    loader, sampler = select_node("DevTinyLoader"), select_node("KSampler")
    canvas.evaluate(f"void {loader}.connect(0, {sampler}, 'model')")
    assert count_model_calls(server, canvas) == 2
    expect(locate_statuses(canvas)).to_have_count(0)


def test_bypassing_the_node_clears_its_status(canvas):
    run_workflow(canvas)
    assert_status(canvas, REPORTER, PATTERN)
    canvas.evaluate(f"{REPORTER}.mode = 4")
    run_workflow(canvas)
    expect(locate_statuses(canvas)).to_have_count(0)


def test_cached_run_after_a_reload_shows_the_status(server, canvas):
    run_workflow(canvas)
    workflow, _ = export_graph(canvas)
    renderer = RENDERERS[canvas.evaluate("+!!LiteGraph.vueNodesMode")]
    reload_frontend(canvas)
    load_workflow(canvas, workflow, renderer)
    assert count_model_calls(server, canvas) == 0
    assert_status(canvas, REPORTER, PATTERN)


def test_undo_keeps_the_status(canvas):
    run_workflow(canvas)
    canvas.mouse.click(1200, 400)  # The frontend records a state at each click.
    set_first_widget(canvas, "CLIPTextEncode", "an edit")
    canvas.mouse.click(1200, 500)
    execute_command(canvas, "Comfy.Undo")
    canvas.wait_for_function(f"{select_node('CLIPTextEncode')}?.widgets[0].value === ''")
    assert_status(canvas, REPORTER, PATTERN)
