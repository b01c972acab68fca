import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import ImageColor

from devtools.comfyui import execute_node, import_package_module

charts, theme = (import_package_module(f"nodes.plots.{name}") for name in ("charts", "theme"))


def test_charts_draw_off_the_main_thread_and_text_is_not_parsed_as_math(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)  # Importing it now fails.
    panel = charts.Panel(r"$\nothing{$", {"a": [1, 2]})
    with ThreadPoolExecutor(1) as pool:
        image = pool.submit(charts.draw_chart, r"$\frac{$", r"$\frac{$", [panel]).result()
    assert image.dtype == torch.float32
    assert image.median() < 0.2 < 0.9 < image.max()


def find_pixel_rows(image, colour):
    """Return the row of each pixel of that colour, below the legend."""
    pixels = (image[0, -330:] * 255).round()
    return (pixels == torch.tensor(ImageColor.getrgb(colour))).all(-1).nonzero()[:, 0]


@pytest.mark.parametrize("steps", [5, 60])
def test_overlapping_lines_are_all_visible(steps):
    image = charts.draw_chart("", "", [charts.Panel("", dict.fromkeys("abcd", range(steps)))])
    assert min(len(find_pixel_rows(image, colour)) for colour in theme.LINES[:4]) > 150


def test_axis_does_not_magnify_a_negligible_correction(model, constant_schedule):
    run = {"sampler": execute_node("KSamplerSelect"), "sigmas": torch.linspace(1, 0, 7)}
    large, tiny = (
        find_pixel_rows(
            execute_node(
                "DCWSchedulePlot", model=model, **run, schedule=constant_schedule, strength=s
            ),
            "#f5a623",
        )
        for s in (1.0, 1e-6)
    )
    assert tiny.max() - tiny.min() < 12 < 60 < large.max() - large.min()
