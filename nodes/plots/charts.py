"""Line charts as ComfyUI images. They use no pyplot and no global state, so any thread can draw."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import theme


class Panel(NamedTuple):
    """`lines` by label, over `x` or the step number. The y axis covers ±`min_axis_limit`."""

    title: str
    lines: Mapping[str, Sequence[float]]
    min_axis_limit: float = 0.0
    x_label: str = "step"
    x: Sequence[float] = ()


def require_matplotlib() -> None:
    """Raise if matplotlib is missing. Nodes call it before sampling, to fail early."""
    if find_spec("matplotlib") is None:
        raise ModuleNotFoundError(
            "This node needs matplotlib. Install dcw-sampling's requirements.txt."
        )


def draw_chart(title: str, note: str, panels: Sequence[Panel], columns: int = 1) -> Tensor:
    """Return an image [1, height, width, 3] of `panels`, with the first panel's legend."""
    require_matplotlib()
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    row_count, width = math.ceil(len(panels) / columns), 3.6 + 3.0 * columns
    note_lines = textwrap.wrap(note, int(10.5 * width))
    legend_top = 0.45 + 0.19 * len(note_lines)
    header_height = legend_top + 0.45 + 0.25 * math.ceil(len(panels[0].lines) / 4)
    height = header_height + 2.5 * row_count
    figure = Figure((width, height), dpi=140, facecolor=theme.BACKGROUND)
    # Fixed margins, in inches: an automatic layout would take as long as the drawing.
    margins = {"left": 0.85 / width, "right": 1 - 0.2 / width, "wspace": 0.22}
    margins |= {"bottom": 0.6 / height, "top": 1 - header_height / height, "hspace": 0.55}
    grid = figure.add_gridspec(row_count, columns, **margins)
    text_style: dict[str, Any] = {"color": theme.TEXT, "parse_math": False}
    for top, text, size in ((0.12, title, 14), (0.45, "\n".join(note_lines), 11)):
        figure.text(0.5, 1 - top / height, text, ha="center", va="top", size=size, **text_style)
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(grid[index], facecolor=theme.BACKGROUND)
        for line_index, values in enumerate(panel.lines.values()):
            # Each line has longer gaps and smaller dots than the last, so that none hides another.
            dash_fraction = 1 - line_index / len(panel.lines)
            axes.plot(
                panel.x or range(1, len(values) + 1),
                values,
                color=theme.LINES[line_index],
                linewidth=2.2,
                dashes=(5 * dash_fraction, 5 * (1 - dash_fraction)),
                marker="o" if len(values) <= 30 else "",
                markersize=2 + 6 * dash_fraction,
            )
        if panel.min_axis_limit:
            axes.update_datalim([(1, -panel.min_axis_limit), (1, panel.min_axis_limit)])
        axes.set_title(panel.title, size=12, y=1.0, **text_style)
        axes.set_xlabel(panel.x_label, size=11, **text_style)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=not panel.x, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        axes.tick_params(colors=theme.TEXT, labelsize=11, length=0)
        axes.grid(color=theme.GRID)
        axes.spines[:].set_visible(False)
    if len(panels[0].lines) > 1:
        style: dict[str, Any] = {"fontsize": 11, "labelcolor": theme.TEXT, "frameon": False}
        style |= {"loc": "upper center", "bbox_to_anchor": (0.5, 1 - legend_top / height)}
        figure.legend(figure.axes[0].lines, panels[0].lines, ncols=4, columnspacing=1, **style)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return torch.from_numpy(np.asarray(canvas.buffer_rgba())[None, ..., :3] / np.float32(255))
