"""Quick pictures of a frame with its landmarks."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from data_tools.ultrasound.contours import closed_spline

_SIDE = 384


def save_preview(path: Path, pixels: np.ndarray, points: np.ndarray | None, note: str = "") -> None:
    """`pixels` is a uint8 canvas, and `points` are in its pixels."""
    picture = Image.fromarray(pixels).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    picture = picture.convert("RGB")
    pen = ImageDraw.Draw(picture)
    if points is not None:
        shown = (points + 0.5) * _SIDE / len(pixels) - 0.5
        pen.polygon(closed_spline(shown).ravel().tolist(), outline="lime")
        for number, (x, y) in enumerate(shown, 1):
            pen.circle((x, y), 3, fill="lime")
            pen.text((x + 5, y + 2), str(number), fill="yellow")
    pen.text((4, 4), note, fill="yellow")
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, compress_level=1)
