// Draws the statuses that nodes/status.py records. The frontend's own progress text is unsuitable:
// it is removed when a run ends, skips nodes in a closed subgraph, and is read as HTML or Markdown.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const WIDGET_NAME = "$$dcw-status";
const MARGIN = 6;
// The tab that queued each prompt that has not started. On older frontends, two tabs can have
// the same workflow id.
const queuedTabs = new Map();
// The texts of each tab's latest prompt. After a reload during a run, the key is the workflow id.
const tabTexts = new Map();
let currentRun = {};
let pendingRequests = Promise.resolve();
let drawnNodes = new Set();

const getActiveTab = () => app.extensionManager.workflow.activeWorkflow;
const hasStatus = (node) =>
  node?.comfyClass?.includes("DCW") && node.constructor.nodeData.input.hidden?.unique_id;

function addStatusWidget(node) {
  const element = document.createElement("div");
  const box = element.appendChild(document.createElement("div"));
  box.className = "dcw-status";
  box.style.cssText = `padding: 0 6px; font: 12px/16px sans-serif; color: var(--input-text);
    white-space: pre-wrap; overflow-wrap: anywhere; contain: inline-size; user-select: text`;
  // Until the frontend has laid it out, the box has no width and a letter on each line.
  const getHeight = () => (box.offsetWidth > 100 ? box.offsetHeight : 0) + 2 * MARGIN;
  const heights = { getMinHeight: getHeight, getMaxHeight: getHeight };
  const options = { serialize: false, margin: MARGIN, ...heights };
  const widget = node.addDOMWidget(WIDGET_NAME, "dcw-status", element, options);
  // The option keeps it out of the prompt, and this out of the saved workflow.
  widget.serialize = false;
  // On some frontends a subgraph node lists only the widgets that were promoted from inside it.
  if (!node.widgets.some(({ name }) => name === WIDGET_NAME)) {
    const descriptor = Object.getOwnPropertyDescriptor(node, "widgets");
    const getPromoted = () => descriptor.get.call(node).filter(({ name }) => name !== WIDGET_NAME);
    Object.defineProperty(node, "widgets", { ...descriptor, get: () => [...getPromoted(), widget] });
  }
  new ResizeObserver(() => {
    if (node.graph && !LiteGraph.vueNodesMode) node.expandToFitContent();
    node.setDirtyCanvas(true, true);
  }).observe(box);
  return widget;
}

// The node, after each subgraph node that contains it: "7:3" is node 3 inside subgraph node 7.
function getNodePath(id) {
  const nodes = [];
  for (const part of id.split(":")) {
    const graph = nodes.length ? nodes.at(-1)?.subgraph : app.graph.rootGraph;
    nodes.push(graph?.getNodeById(part));
  }
  return hasStatus(nodes.at(-1)) ? nodes : [];
}

function drawStatuses() {
  const texts = tabTexts.get(getActiveTab()) ?? tabTexts.get(app.graph.rootGraph.id) ?? {};
  const lines = new Map();
  for (const [id, text] of Object.entries(texts))
    for (const node of getNodePath(id)) lines.set(node, [...(lines.get(node) ?? []), text]);
  for (const node of new Set([...drawnNodes, ...lines.keys()])) {
    if (!node.graph) continue;
    const widget = node.widgets?.find(({ name }) => name === WIDGET_NAME) ?? addStatusWidget(node);
    widget.element.firstChild.textContent = lines.get(node)?.join("\n") ?? "";
  }
  drawnNodes = new Set(lines.keys());
}

async function fetchStatuses(run) {
  const { prompt_id, cached, stopped } = run;
  run.tab ??= queuedTabs.get(prompt_id);
  queuedTabs.delete(prompt_id);
  const body = JSON.stringify({ prompt_id, cached, stopped });
  const response = await api.fetchApi("/dcw/status", { method: "POST", body });
  if (!response.ok) return;
  const { workflow_id, texts } = await response.json();
  tabTexts.set(run.tab ?? workflow_id, texts);
  drawStatuses();
}

// Requests run in order, so that an earlier response never replaces a later one.
function updateRun(prompt_id, changes) {
  if (currentRun.prompt_id !== prompt_id) currentRun = { prompt_id };
  const run = Object.assign(currentRun, changes);
  pendingRequests = pendingRequests.then(() => fetchStatuses(run)).catch(console.error);
}

function stopRun({ detail }) {
  // An interruption is broadcast, so it may concern another client's prompt.
  if (detail.prompt_id === currentRun.prompt_id)
    updateRun(detail.prompt_id, { stopped: detail.node_id });
}

api.addEventListener("dcw.status", ({ detail }) => updateRun(detail.prompt_id));
api.addEventListener("execution_cached", ({ detail }) =>
  updateRun(detail.prompt_id, { cached: detail.nodes }),
);
api.addEventListener("execution_interrupted", stopRun);
api.addEventListener("execution_error", stopRun);

app.registerExtension({
  name: "dcw-sampling.status",
  setup() {
    const { queuePrompt } = api;
    api.queuePrompt = function (...args) {
      const tab = getActiveTab();
      const request = queuePrompt.apply(this, args);
      // A prompt's first events can arrive before its id does. The caller handles a rejection.
      const recorded = request.then(({ prompt_id }) => queuedTabs.set(prompt_id, tab), () => {});
      pendingRequests = Promise.all([pendingRequests, recorded]);
      return request;
    };
    // Older frontends have no afterLoadGraph, and call their last hook before the tab is active.
    const { loadGraphData } = app;
    app.loadGraphData = async function (...args) {
      const result = await loadGraphData.apply(this, args);
      drawStatuses();
      return result;
    };
  },
  // Called after a change of tab, an undo or a redo.
  afterLoadGraph: drawStatuses,
  // Both statements are for older frontends' Vue renderer.
  nodeCreated(node) {
    if (!hasStatus(node)) return;
    // Without this it accepts no typed decimal point, so 0.0004 is read as 4.
    for (const { options } of node.widgets ?? []) options.maxFractionDigits = options.precision;
    // It does not draw a widget that is added after another one was edited.
    addStatusWidget(node);
  },
});
