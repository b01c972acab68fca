"""A chart of each step's weights, with one panel per term and one line per band."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from ...dcw_core.correction import AppliedWeights
from . import charts

_FIXED_TERMS = (
    "The paper's term (λ)",
    "The prediction's last change (μ₁)",
    "The change before (μ₂)",
)
_CONTROLLER_TERMS = (
    "The noise estimate (the paper's term)",
    "The prediction's first difference",
    "Its second difference",
    "Its third difference",
    "The prediction",
)
# Weights within this of 0 hardly change an image, so no axis is shorter.
_MIN_AXIS_LIMIT = 0.02


def draw_weights_chart(
    title: str, note: str, sigmas: Sequence[float], weights: AppliedWeights
) -> Tensor:
    """Return the chart as an image. `weights` are a corrector's, after a run over `sigmas`."""
    applied = (weights.get(step, []) for step in pairwise(sigmas))
    steps = [step.tolist() if isinstance(step, Tensor) else step for step in applied]
    term_count = max(map(len, steps), default=0)
    band_count = max((len(row) for step in steps for row in step), default=2)
    levels = [f"detail {level}" for level in range(2, band_count)]
    band_names = ["finest detail" if levels else "detail", *levels, "shapes"][-band_count:]
    titles = _FIXED_TERMS if term_count <= len(_FIXED_TERMS) else _CONTROLLER_TERMS + _FIXED_TERMS
    panels = []
    for term, panel_title in enumerate(titles[: max(1, term_count)]):
        rows = [step[term] if term < len(step) else [0.0] * band_count for step in steps]
        lines = {band_names[b]: [row[b] for row in rows] for b in reversed(range(band_count))}
        panels.append(charts.Panel(panel_title, lines, _MIN_AXIS_LIMIT))
    return charts.draw_chart(title, note, panels, columns=1 + (term_count > len(_FIXED_TERMS)))
