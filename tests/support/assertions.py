"""Inequality checks that fail on NaN, which `not torch.equal(...)` would accept."""

import torch
from torch import Tensor


def is_changed(actual: Tensor, baseline: Tensor) -> bool:
    """Whether any value differs. Asserts that both tensors are finite."""
    assert actual.isfinite().all(), "actual has NaN or infinite values."
    assert baseline.isfinite().all(), "baseline has NaN or infinite values."
    return not torch.equal(actual, baseline)
