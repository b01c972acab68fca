"""ComfyUI's way into the pack."""

from typing import Any

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> Any:
    # Imported here, so that tools which import this folder do not need ComfyUI.
    from .nodes import DCWExtension

    return DCWExtension()
