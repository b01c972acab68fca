"""Builds, edits and inspects a small workflow on the real frontend's canvas."""

import re
from itertools import count

from playwright.sync_api import expect

from devtools.browser import load_workflow, run_workflow

_BUILD_GRAPH = """([steps, patches]) => {
    const add = (type, x, y, values = {}) => {
        const node = LiteGraph.createNode(type);
        node.pos = [x, y];
        app.graph.add(node);
        for (const widget of node.widgets ?? []) widget.value = values[widget.name] ?? widget.value;
        return node;
    };
    const loader = add("DevTinyLoader", 100, 150);
    const prompt = add("CLIPTextEncode", 100, 600);
    const latent = add("EmptyLatentImage", 100, 400, { width: 64, height: 64 });
    const model = patches.reduce((before, [type, values], row) => {
        const patch = add(type, 450, 150 + 150 * row, values);
        before.connect(0, patch, type == "ComfySwitchNode" ? "on_true" : "model");
        if (type == "ComfySwitchNode") loader.connect(0, patch, "on_false");
        return patch;
    }, loader);
    const sampler = add("KSampler", 800, 150, { steps, control_after_generate: "fixed" });
    loader.connect(1, prompt, "clip");
    const inputs = { model, positive: prompt, negative: prompt, latent_image: latent };
    for (const [name, node] of Object.entries(inputs)) node.connect(0, sampler, name);
    sampler.connect(0, add("DevSink", 800, 700), 0);
    app.canvas.ds.scale = 1;
    app.canvas.ds.offset = [0, 0];
}"""
_SEEDS = count(1)


def build_workflow(page, patches, steps=6, renderer="litegraph"):
    """Open a KSampler graph in a new tab. Each of `patches` is a node's type and widget values."""
    load_workflow(page, None, renderer)
    page.evaluate(_BUILD_GRAPH, [steps, patches])
    change_seed(page)


def select_node(node_type):
    """A JavaScript expression for the first node of that type."""
    return f"app.graph.nodes.find(node => node.type == '{node_type}')"


def set_first_widget(page, node_type, value):
    page.evaluate(f"value => {select_node(node_type)}.widgets[0].value = value", value)


def change_seed(page):
    """Set a seed that no test has used, so that the sampler is not cached."""
    set_first_widget(page, "KSampler", next(_SEEDS))


def convert_to_subgraph(page, node_type):
    page.evaluate(f"void app.graph.convertToSubgraph(new Set([{select_node(node_type)}]))")


def count_model_calls(server, page):
    """Run the workflow, and return its number of model calls."""
    previous_count = len(server.model_calls)
    run_workflow(page)
    return len(server.model_calls) - previous_count


def restart_server(server, page):
    server.stop()
    server.start()
    page.wait_for_function("app.api.socket?.readyState == WebSocket.OPEN")


def locate_statuses(page):
    return page.locator(".dcw-status:visible:not(:empty)")


def assert_status(page, node, pattern, max_gap=1000):
    """The only visible status fully matches `pattern`, and lies inside `node` (JavaScript).

    `max_gap` is the most pixels between the bottom of the status and that of the node.
    """
    status = locate_statuses(page)
    expect(status).to_have_text([re.compile(f"^(?:{pattern})$")])
    page.wait_for_function(
        f"""status => {{
            const node = {node}, [x, y, width, height] = node.boundingRect;
            const [left, top] = app.canvasPosToClientPos([x, y]);
            const [right, bottom] = app.canvasPosToClientPos([x + width, y + height]);
            const drawn = document.querySelector(`.lg-node[data-node-id="${{node.id}}"]`);
            const outer = drawn?.getBoundingClientRect() ?? {{ left, top, right, bottom }};
            const box = status.getBoundingClientRect();
            const gap = (outer.bottom - box.bottom) / Math.max(1, app.canvas.ds.scale);
            return box.width > 150 && gap < {max_gap}
                && ["left", "top"].every(side => box[side] >= outer[side])
                && ["right", "bottom"].every(side => box[side] <= outer[side]);
        }}""",
        arg=status.element_handle(),
        timeout=30_000,
    )
