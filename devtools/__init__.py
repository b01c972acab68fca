"""Code shared by the demo, the tests and the benchmarks. It is not distributed.

The directory is also a node package: the test server loads it for its model loaders.
"""

from typing import Any


async def comfy_entrypoint() -> Any:
    from .loaders import LoaderExtension

    return LoaderExtension()
