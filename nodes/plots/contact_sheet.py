"""A labelled contact sheet."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.utils import make_grid  # type: ignore[import-untyped]

from . import theme

# The limits of a cell's longer side, in pixels.
_MIN_CELL_SIZE, _MAX_CELL_SIZE = 384, 1024


def draw_contact_sheet(cells: Sequence[tuple[str, Tensor]], note: str) -> Tensor:
    """Return one image [1, height, width, 3] of `cells`, with `note` below them.

    Each cell is a label and a batch of images, [n, height, width, channels] from 0 to 1.
    """
    grids = [_draw_image_grid(images) for _, images in cells]
    width, height = grids[0].size
    font_size = max(16, width // 14)
    gap, font, note_size = font_size // 3, ImageFont.load_default(font_size), 0.6 * font_size
    column_count = len(cells) if len(cells) <= 3 else math.ceil(math.sqrt(len(cells)))
    cell_width, cell_height = width + gap, height + font_size + 3 * gap
    sheet_width = gap + cell_width * column_count
    note_top = cell_height * math.ceil(len(cells) / column_count)
    note_lines = textwrap.wrap(note, int(1.7 * sheet_width / note_size))
    sheet_height = note_top + gap + font_size * len(note_lines)
    sheet = Image.new("RGB", (sheet_width, sheet_height), theme.BACKGROUND)
    canvas = ImageDraw.Draw(sheet)
    for row, line in enumerate(note_lines):
        canvas.text((gap, note_top + font_size * row), line, theme.TEXT, font_size=note_size)
    for index, ((label, _), grid) in enumerate(zip(cells, grids, strict=True)):
        row, column = divmod(index, column_count)
        left, top = gap + cell_width * column, cell_height * row
        label_center = left + width / 2, top + gap + font_size / 2
        canvas.text(label_center, label, theme.TEXT, font, anchor="mm")
        sheet.paste(grid, (left, top + font_size + 2 * gap))
    return torch.from_numpy(np.array(sheet))[None] / 255


def _draw_image_grid(images: Tensor) -> Image.Image:
    pixels = (images[..., :3].float().nan_to_num().clamp(0, 1) * 255).round().byte().cpu()
    tiled = make_grid(pixels.movedim(-1, 1), math.ceil(math.sqrt(len(images))), padding=0)
    grid = Image.fromarray(tiled.movedim(0, -1).numpy())
    grid.thumbnail((_MAX_CELL_SIZE, _MAX_CELL_SIZE))
    # An integer factor, so that upscaling neither blurs nor sharpens the images.
    zoom = math.ceil(_MIN_CELL_SIZE / max(grid.size))
    return grid.resize((grid.width * zoom, grid.height * zoom), Image.Resampling.NEAREST)
