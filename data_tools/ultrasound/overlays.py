"""Quick pictures of a frame with its landmarks."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from data_tools.ultrasound.canvas import Canvas
from data_tools.ultrasound.contours import LANDMARKS, closed_spline

POINTS_COLOUR, TRUTH_COLOUR = "deepskyblue", "lime"
_SIDE, _BAR_MM = 384, 10


def save_preview(
    path: Path,
    pixels: np.ndarray,
    canvas: Canvas,
    points: np.ndarray | None,
    truth: np.ndarray | None = None,
    note: str = "",
) -> None:
    """`pixels` is a uint8 canvas. The `points` and a mask's outline, `truth`, are on it."""
    picture = Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    picture = picture.convert("RGB")
    pen, zoom, legend = ImageDraw.Draw(picture), _SIDE / canvas.size, {}

    def write(x: float, y: float, text: str, colour: str, anchor: str = "la") -> None:
        pen.text((x, y), text, colour, anchor=anchor, stroke_width=1, stroke_fill="black")

    if truth is not None and len(truth) > LANDMARKS:
        pen.polygon(((truth + 0.5) * zoom - 0.5).ravel().tolist(), outline=TRUTH_COLOUR)
        legend["True outline"] = TRUTH_COLOUR
    if points is not None:
        shown = (points + 0.5) * zoom - 0.5
        pen.polygon(closed_spline(shown).ravel().tolist(), outline=POINTS_COLOUR)
        for number, (x, y) in enumerate(shown, 1):
            pen.circle((x, y), 3, fill=POINTS_COLOUR)
            write(x + 5, y + 2, str(number), "white")
        legend["Landmarks and their spline"] = POINTS_COLOUR
    write(4, 4, note, "yellow")
    for line, (label, colour) in enumerate(legend.items(), 1):
        write(4, _SIDE - 2 - 14 * line, label, colour)
    end = _SIDE - 10
    pen.line([end - _BAR_MM * zoom / canvas.spacing_mm, end, end, end], "white", 2)
    write(end, end - 3, f"{_BAR_MM} mm", "white", "rd")
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, compress_level=1)
