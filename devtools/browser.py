"""ComfyUI's real frontend in headless Chromium."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import Any

from playwright.sync_api import Page, sync_playwright

from .server import Server

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)

# Each of these would otherwise open a dialog over the canvas.
_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Workflow.ShowMissingModelsWarning": False,
}

RENDERERS = ("litegraph", "vue")


@contextmanager
def open_frontend(server: Server) -> Iterator[Page]:
    server.post("/api/settings", _SETTINGS).raise_for_status()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.set_default_timeout(120_000)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.add_init_script("localStorage.vueNodesBannerDismissed = true")
        page.goto(server.url)
        _wait_for_startup(page)
        yield page


def reload_frontend(page: Page) -> None:
    page.reload()
    _wait_for_startup(page)


def _wait_for_startup(page: Page) -> None:
    page.wait_for_function("!!window.LiteGraph?.registered_node_types.DCWApply")
    page.wait_for_function("!!window.app?.extensionManager.workflow.activeWorkflow")


def close_inactive_tabs(page: Page) -> None:
    page.evaluate(
        """async () => {
            const store = app.extensionManager.workflow;
            for (const tab of [...store.openWorkflows])
                if (!store.isActive(tab)) await store.closeWorkflow(tab);
        }"""
    )


def load_workflow(page: Page, workflow: dict[str, Any] | None, renderer: str = "litegraph") -> None:
    """Open a workflow as a template opens, or an empty canvas, in one of the two renderers."""
    page.evaluate(
        """async ([workflow, vue]) => {
            const { setting } = app.extensionManager;
            const empty = { nodes: [], links: [], last_node_id: 0, last_link_id: 0, version: 0.4 };
            if (setting.get("Comfy.VueNodes.Enabled") !== vue) {
                await app.loadGraphData(empty);
                await setting.set("Comfy.VueNodes.Enabled", vue);
            }
            const options = { openSource: "template" };
            await app.loadGraphData(workflow ?? empty, true, true, null, options);
        }""",
        [workflow, renderer == "vue"],
    )
    wait_for_layout(page)


def export_graph(page: Page) -> tuple[dict[str, Any], dict[str, Any]]:
    """The canvas as the frontend would save it, and the prompt that it would queue."""
    state = json.loads(page.evaluate("async () => JSON.stringify(await app.graphToPrompt())"))
    return state["workflow"], state["output"]


def run_workflow(page: Page, prompt: dict[str, Any] | None = None) -> None:
    """Press Run, and wait until the result is drawn. `prompt` is sent in place of the canvas's."""
    page.evaluate(
        """prompt => new Promise((resolve, reject) => {
            const { api } = app, { queuePrompt } = api;
            const fail = details => reject(Error(JSON.stringify(details)));
            api.addEventListener("execution_success", () => resolve(), { once: true });
            const onError = ({ detail }) => fail([detail.node_type, detail.exception_message]);
            api.addEventListener("execution_error", onError, { once: true });
            api.queuePrompt = (number, data, ...rest) => {
                api.queuePrompt = queuePrompt;
                const sent = { ...data, output: prompt ?? data.output };
                return api.queuePrompt(number, sent, ...rest).catch(error => fail(error.response));
            };
            app.queuePrompt(0);
        })""",
        prompt,
    )
    wait_for_layout(page)


def get_node_boxes(page: Page) -> dict[str, list[float]]:
    """Where each node is in the window: its left, top, right and bottom, by id."""
    return dict(
        page.evaluate(
            """() => Object.fromEntries(app.canvas.graph.nodes.map(node => {
                const drawn = document.querySelector(`.lg-node[data-node-id="${node.id}"]`);
                const box = drawn?.getBoundingClientRect(), [x, y, w, h] = node.boundingRect;
                const corners = [[x, y], [x + w, y + h]].flatMap(p => app.canvasPosToClientPos(p));
                return [node.id, box ? [box.left, box.top, box.right, box.bottom] : corners];
            }))"""
        )
    )


def find_overlaps(page: Page) -> list[tuple[str, str]]:
    """The ids of the nodes that cover each other, or that the "minimap" covers."""
    boxes = get_node_boxes(page)
    if minimap := page.locator(".litegraph-minimap").bounding_box():
        left, top = minimap["x"], minimap["y"]
        boxes["minimap"] = [left, top, left + minimap["width"], top + minimap["height"]]
    return [
        (first, second)
        for (first, a), (second, b) in combinations(boxes.items(), 2)
        if a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
    ]


def wait_for_layout(page: Page) -> None:
    """Wait for the frames that it takes for a text or an image to resize its node."""
    page.evaluate(
        """async () => {
            for (let frame = 0; frame < 4; frame++) {
                await new Promise(resolve => setTimeout(resolve, 50));
                await new Promise(requestAnimationFrame);
            }
        }"""
    )
