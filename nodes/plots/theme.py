"""A colour-blind-safe palette for ComfyUI's dark canvas."""

BACKGROUND = "#202020"
TEXT = "#e8e8e8"
GRID = "#404040"
LINES = ("#b0b0b0", "#f5a623", "#56b4e9", "#2ecc9a", "#e58fc2")
