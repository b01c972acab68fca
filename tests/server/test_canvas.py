"""The nodes' widgets, plots and help on the real frontend's canvas, in both of its renderers."""

import pytest
from playwright.sync_api import expect

from devtools.browser import RENDERERS, export_graph, load_workflow, run_workflow, wait_for_layout
from devtools.comfyui import ROOT
from devtools.server import build_tiny_graph

HELP_PATHS = sorted(ROOT.glob("web/docs/*.md"))
ADD_NODE = """type => {
    const node = LiteGraph.createNode(type);
    node.pos = app.clientPosToCanvasPos([600, 150]);
    app.graph.add(node);
    app.canvas.selectNode(node);
}"""
# The width at which the image is drawn, which is less than its element's if that is letterboxed.
GET_DRAWN_WIDTH = """image => {
    const { width, height } = image.getBoundingClientRect();
    const drawn = Math.min(width, (height * image.naturalWidth) / image.naturalHeight);
    return drawn / app.canvas.ds.scale;
}"""


@pytest.mark.parametrize(
    "node_id", ["DCWSchedulePlot", "DCWBiasProbe", "DCWCompare", "DCWNoiseSchedule", "DCWCalibrate"]
)
def test_new_node_draws_its_plot_at_a_readable_width(server, page, node_id):
    graph, values = build_tiny_graph("SD15", steps=5)
    key = server.add_with_defaults(graph, node_id, values)
    graph["1000"] = graph.pop(key)
    if "model_kind" in graph["1000"]["inputs"]:
        graph["1000"]["inputs"]["model_kind"] = "ordinary"
    load_workflow(page, None, "vue")
    page.evaluate("app.graph.last_node_id = 999")
    page.evaluate(ADD_NODE, node_id)
    run_workflow(page, graph)
    plot = page.locator(".lg-node img").first
    expect(plot).to_have_js_property("complete", True)
    assert plot.evaluate(GET_DRAWN_WIDTH) > 340


@pytest.mark.parametrize("renderer", RENDERERS)
def test_low_widget_retains_four_decimal_places(page, renderer):
    load_workflow(page, None, renderer)
    page.evaluate(ADD_NODE, "DCWScheduleConstant")
    wait_for_layout(page)
    if renderer == "vue":
        field = page.locator(".lg-node input").first
    else:
        row = "app.graph.nodes[0].widgets[0].last_y"
        page.mouse.click(700, 160 + page.evaluate(f"{row} * app.canvas.ds.scale"))
        field = page.locator(".graphdialog input")
    field.select_text()
    field.press_sequentially("0.0004")
    field.press("Enter")
    page.evaluate("document.activeElement.blur()")
    (node,) = export_graph(page)[1].values()
    assert node["inputs"]["low"] == 0.0004


def test_searching_for_dcw_finds_every_node(page):
    load_workflow(page, None)
    page.mouse.dblclick(700, 500)
    page.locator(".comfy-vue-node-search-container input, [role=search] input").first.fill("DCW")
    names = page.evaluate(
        """Object.entries(LiteGraph.registered_node_types)
            .filter(([id]) => id.startsWith("DCW")).map(([, type]) => type.title)"""
    )
    assert len(names) == len(HELP_PATHS)
    options = page.get_by_role("option")
    expect(options.first).to_contain_text("DCW")
    # Only the rows in view exist, so move through the list.
    listed_text = ""
    for _ in names:
        listed_text += " ".join(options.all_text_contents())
        page.keyboard.press("ArrowDown")
    page.keyboard.press("Escape")
    assert [name for name in names if name not in listed_text] == []


@pytest.mark.parametrize("path", HELP_PATHS, ids=lambda path: path.stem)
def test_help_opens_in_the_app_and_fits_its_panel(page, path):
    load_workflow(page, None)
    page.evaluate(ADD_NODE, path.stem)
    # Newer frontends have help in a panel on the right, and older ones in the node library.
    panel = page.get_by_label("Toggle properties panel")
    if has_right_panel := panel.count():
        panel.first.click()
        page.get_by_test_id("panel-tab-info").click()
    else:
        page.get_by_test_id("info-button").dispatch_event("click")
    content = page.locator(".node-help-content")
    opening_text = path.read_text(encoding="utf-8").replace("`", "")[:60]
    assert len(opening_text) == 60
    expect(content).to_contain_text(opening_text, timeout=20_000)
    has_overflow = (
        "e => [e, ...e.querySelectorAll('*')].some(e => e.scrollWidth > e.clientWidth + 1)"
    )
    is_too_wide = content.evaluate(has_overflow)
    if has_right_panel:
        panel.last.click()
    else:
        page.evaluate("app.extensionManager.sidebarTab.toggleSidebarTab('node-library')")
    assert not is_too_wide
