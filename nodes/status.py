"""What a node did, on the node and in the log. web/status.js draws it.

A status is recorded against the node that was executing when it was reported: for a model patch,
the sampler. It is displayed for the prompts that use that execution's output, fresh or cached, and
for no others, so a node never has to clear its own status.

A node that has a status puts `create_status_fields()` in its schema. Without `not_idempotent`,
ComfyUI may give it the cached output of an equal node, whose status names that node.
"""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import nodes as comfy_nodes
from aiohttp import web
from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context

from .prompt_queue import Prompt, find_queue_item, get_running_node, get_running_server

logger = logging.getLogger("dcw-sampling")

_MAX_LINES = 3
_OVERFLOW_TEXT = "Ran with other settings too"
_STOPPED_TEXT = "The run stopped before it finished."


@dataclass
class _Entry:
    """One node's status from one execution. `runs` has each run's change, by reported text."""

    message: str | None = None
    runs: dict[str, list[float | None]] = field(default_factory=dict)


@dataclass
class _Execution:
    prompt_id: str | None = None
    entries: dict[str, _Entry] = field(default_factory=dict)


@dataclass(frozen=True)
class Status:
    node_id: str | None = None

    @classmethod
    def from_node(cls, node: Any) -> "Status":
        """The status of the node class that is executing. It stays valid in later prompts."""
        return cls(getattr(node.hidden, "unique_id", None))

    def show(self, text: str) -> None:
        """Display the plain `text` until the executing node shows or reports something else."""
        logger.info("DCW: %s", text)
        self._get_entry().message = text
        _notify_client()

    def report(self, text: str, relative_change: float | None = None) -> None:
        """Add one sampling run to the summary. Equal texts are counted, and logged once.

        `relative_change` is the norm of the largest correction, as a fraction of the latent's.
        """
        entry = self._get_entry()
        entry.message = None
        if text not in entry.runs and len(entry.runs) >= _MAX_LINES:
            text = _OVERFLOW_TEXT
        if text not in entry.runs:
            logger.info("DCW: %s", _format_runs(text, [relative_change]))
        entry.runs.setdefault(text, []).append(relative_change)
        _notify_client()

    def _get_entry(self) -> _Entry:
        prompt, executing_id = get_running_node()
        if not prompt or not self.node_id:
            return _Entry()
        execution = _get_execution(_get_signature(prompt, _get_prompt_node_id(executing_id), {}))
        if execution.prompt_id != (prompt_id := get_executing_context().prompt_id):
            execution.prompt_id, execution.entries = prompt_id, {}
        return execution.entries.setdefault(self.node_id, _Entry())


async def _serve_statuses(request: web.Request) -> web.Response:
    """The client passes on what ComfyUI told it: the `cached` node ids, and the `stopped` one."""
    query = await request.json()
    if not (item := find_queue_item(query["prompt_id"])):
        raise web.HTTPNotFound(text="prompt_id is neither running nor in the history.")
    workflow = item[3].get("extra_pnginfo", {}).get("workflow", {})
    texts = _get_texts(item[1], item[2], query.get("cached", ()), query.get("stopped", ""))
    return web.json_response({"workflow_id": workflow.get("id"), "texts": texts})


def _get_texts(
    prompt_id: str, prompt: Prompt, cached_ids: Collection[str], stopped_id: str
) -> dict[str, str]:
    """Each node's status by id, from the executions whose outputs this prompt uses."""
    lines: dict[str, dict[str, list[float | None]]] = defaultdict(dict)
    signatures: dict[str, str] = {}
    # Equal nodes share one execution.
    executed_ids = {_get_signature(prompt, node_id, signatures): node_id for node_id in prompt}
    for signature, executed_id in executed_ids.items():
        execution = _get_execution(signature)
        if execution.prompt_id != prompt_id and executed_id not in cached_ids:
            continue
        was_stopped = signature == signatures.get(_get_prompt_node_id(stopped_id))
        # Copied, because the worker thread may be adding to them.
        for node_id, entry in execution.entries.copy().items():
            message = _STOPPED_TEXT if was_stopped else entry.message
            for text, changes in ({message: []} if message else entry.runs.copy()).items():
                lines[node_id].setdefault(text, []).extend(changes)
    return {
        node_id: "\n".join(_format_runs(text, changes) for text, changes in runs.items())
        for node_id, runs in lines.items()
    }


@lru_cache(maxsize=10_000)
def _get_execution(signature: str) -> _Execution:
    """The mutable record of the latest execution with this signature."""
    return _Execution()


def _get_signature(prompt: Prompt, node_id: str, memo: dict[str, str]) -> str:
    """A hash of the node and its ancestors, by which ComfyUI's cache also identifies an output."""
    if node_id not in memo:
        memo[node_id] = ""  # ComfyUI accepts a cycle among nodes that no output needs.
        node = prompt.get(node_id, {})
        inputs = {
            name: [_get_signature(prompt, value[0], memo), value[1]] if is_link(value) else value
            for name, value in node.get("inputs", {}).items()
        }
        node_class = comfy_nodes.NODE_CLASS_MAPPINGS.get(node.get("class_type"))
        identity = node_id if getattr(node_class, "NOT_IDEMPOTENT", False) else None
        serialized = json.dumps([node.get("class_type"), identity, inputs], sort_keys=True)
        memo[node_id] = hashlib.sha256(serialized.encode()).hexdigest()
    return memo[node_id]


def _get_prompt_node_id(node_id: str) -> str:
    """A node that another expanded into, such as a loop's body, has that node's id as a prefix."""
    return node_id.partition(".")[0]


def _notify_client() -> None:
    server, context = get_running_server(), get_executing_context()
    if server and server.client_id and context:
        server.send_sync("dcw.status", {"prompt_id": context.prompt_id}, server.client_id)


def _format_runs(text: str, relative_changes: list[float | None]) -> str:
    line = text if len(relative_changes) < 2 else f"{len(relative_changes)} runs: {text}"
    measured = [change for change in relative_changes if change is not None]
    if not measured:
        return line
    minimum, maximum = _format_percent(min(measured)), _format_percent(max(measured))
    range_text = maximum if minimum == maximum else f"{minimum} to {maximum}"
    return f"{line.removesuffix('.')}. Its largest step moved the latent by {range_text}."


def _format_percent(fraction: float) -> str:
    return "under 0.1%" if 0 < fraction < 0.001 else f"{fraction:.{0 if fraction >= 0.1 else 1}%}"


# At import, because ComfyUI 0.3.75 never calls an extension's `on_load`.
if _server := get_running_server():
    _server.routes.post("/dcw/status")(_serve_statuses)
