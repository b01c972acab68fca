"""DCW for diffusers pipelines. docs/library.md lists the supported schedulers."""

from .pipeline import disable_dcw, enable_dcw

__all__ = ["disable_dcw", "enable_dcw"]
