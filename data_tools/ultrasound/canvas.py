"""The square that the detector sees, and the exact map between it and a frame's own pixels."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from data_tools.errors import InputError
from data_tools.settings import Settings, setting
from data_tools.sweeps import Sweep


@dataclass(frozen=True, kw_only=True)
class Canvas(Settings):
    """Section 2: frames are resampled, then padded or cropped about their centre."""

    title = "The canvas"

    size: int = setting(512, "Side of the square in pixels, a multiple of 32.", within=(32, 2048))
    spacing_mm: float = setting(0.169, "Spacing of the square.", within=(0.01, 10))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size % 32:
            raise InputError(f"--size={self.size}: five poolings need a multiple of 32.")

    def from_pixels(self, sweep: Sweep, points: np.ndarray) -> np.ndarray:
        offsets = (points - sweep.centre) * sweep.spacing / self.spacing_mm
        return offsets @ sweep.to_screen.T + (self.size - 1) / 2

    def to_pixels(self, sweep: Sweep, points: np.ndarray) -> np.ndarray:
        offsets = (points - (self.size - 1) / 2) @ sweep.to_screen
        return offsets * self.spacing_mm / sweep.spacing + sweep.centre

    def contains(self, points: np.ndarray, margin_mm: float = 0) -> np.ndarray:
        middle = (self.size - 1) / 2
        return np.abs(points - middle).max(axis=-1) <= middle - margin_mm / self.spacing_mm

    def draw(self, sweep: Sweep, frame: int) -> np.ndarray:
        """uint8 (size, size). The frame's own range fills 0 to 255, whatever its bit depth."""
        pixels = sweep.frames[frame].astype(np.float32, copy=False)
        low, high = pixels.min(), pixels.max()
        if low == high:
            return np.zeros((self.size, self.size), np.uint8)
        # Pillow measures from the corner of the first pixel, and filters as it shrinks.
        centre, half = sweep.centre + 0.5, self.size * self.spacing_mm / sweep.spacing / 2
        margin = 2 + half / self.size * 2
        start, end = np.floor(centre - half - margin), np.ceil(centre + half + margin)
        padded = Image.fromarray((pixels - low) / (high - low)).crop((*start, *end))
        box = (*(centre - half - start), *(centre + half - start))
        square = np.asarray(padded.resize((self.size,) * 2, Image.Resampling.BILINEAR, box))
        to_screen = sweep.to_screen
        square = square if to_screen[0, 0] else square.T
        return np.rint(255 * square[:: int(to_screen[1].sum()), :: int(to_screen[0].sum())]).astype(
            np.uint8
        )
