"""The band projection, and its tuned kernels."""

from .projection import add_bands, resolve_dims

__all__ = ["add_bands", "resolve_dims"]
