"""Where the probe lies, and where the tissue that it has pushed aside came from."""

from typing import Protocol

import numpy as np

from data_tools.phantoms.anatomy import Anatomy


class Probe(Protocol):
    def at(self, z: float) -> tuple[np.ndarray, float]:
        """The (x, y) of its axis, and its radius."""

    def undeformed(self, points: np.ndarray) -> np.ndarray:
        """Where the tissue at float32 points (..., 3) lay before."""


class RoundProbe:
    """Fills the rectum, and widens or narrows it without changing any tissue's area."""

    def __init__(self, anatomy: Anatomy, rng: np.random.Generator) -> None:
        self.anatomy, self.radius = anatomy, anatomy.rectum_mm * rng.uniform(0.7, 1.25)

    def at(self, z: float) -> tuple[np.ndarray, float]:
        return self.anatomy.rectum_centre[:2], self.radius

    def undeformed(self, points: np.ndarray) -> np.ndarray:
        before, (x, y) = points.copy("K"), self.anatomy.rectum_centre[:2].tolist()
        across, along = points[..., 0] - x, points[..., 1] - y
        squares = np.maximum(across * across + along * along, self.radius**2)
        scale = np.sqrt(1 + (self.anatomy.rectum_mm**2 - self.radius**2) / squares)
        before[..., 0], before[..., 1] = x + scale * across, y + scale * along
        return before
