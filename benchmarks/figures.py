"""The benchmarks' same-seed sheets, and the chart of quality against model calls."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

type Series = Mapping[str, list[tuple[int, float]]]

_SERIES_STYLES: dict[str, dict[str, Any]] = {
    "DCW Accelerate": {"color": "#0072b2", "marker": "o", "linewidth": 3},
    "DCW Apply": {"color": "#56b4e9", "marker": "o"},
    "best built-in": {"color": "#d55e00", "marker": "s", "label": "best sampler and scheduler"},
    "euler": {"color": "#555555", "marker": "^"},
    "LazyCache": {"color": "#cc79a7", "marker": "D"},
}


def save_sheet(rows: Mapping[str, Tensor], path: Path) -> None:
    """Save one labelled row per batch of images [B, 3, H, W] in [0, 1]."""
    column_count = max(len(images) for images in rows.values())
    figure = Figure((1.28 * column_count + 0.1, 1.5 * len(rows)), dpi=100, layout="constrained")
    grid = figure.subplots(len(rows), squeeze=False)
    for axes, (label, images) in zip(grid.flat, rows.items(), strict=True):
        axes.imshow(images.permute(2, 0, 3, 1).flatten(1, 2), interpolation="nearest")
        axes.set_title(label, loc="left", fontsize=9, pad=2)
        axes.set_axis_off()
    figure.savefig(path)


def save_chart(panels: Mapping[str, Series], path: Path) -> None:
    """Save one panel per title. A series is a list of model calls with their PSNR."""
    figure = Figure((4.8 * len(panels), 4.2), dpi=110, layout="constrained")
    grid = figure.subplots(1, len(panels), squeeze=False)
    for axes, (title, series) in zip(grid.flat, panels.items(), strict=True):
        for name, style in _SERIES_STYLES.items():
            if name in series:
                axes.plot(*zip(*sorted(series[name]), strict=True), **{"label": name, **style})
        axes.set(title=title, xlabel="model calls", xscale="log")
        ticks = [5, 6, 8, 10, 16, 20, 32]
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel("PSNR to the reference solution, dB")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path)
