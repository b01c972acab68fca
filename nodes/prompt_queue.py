"""ComfyUI's server, and the prompts (workflows in its API format) in its queue and history."""

import sys
from typing import Any

from comfy_execution.utils import get_executing_context

# Each node's class_type and inputs, by node id.
Prompt = dict[str, Any]


def get_running_server() -> Any:
    """Looked up, not imported: a script that runs the nodes has no server, and gets None."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def find_queue_item(prompt_id: str) -> Any:
    """Return ComfyUI's (number, prompt_id, prompt, extra_data, ...), or None."""
    if not (server := get_running_server()):
        return None
    queue = server.prompt_queue
    running = [item for item in list(queue.currently_running.values()) if item[1] == prompt_id]
    return running[0] if running else queue.history.get(prompt_id, {}).get("prompt")


def get_running_node() -> tuple[Prompt, str]:
    """Return the running prompt and the executing node's id, both empty outside a server."""
    context = get_executing_context()
    item = context and find_queue_item(context.prompt_id)
    return (item[2], context.node_id) if item else ({}, "")
