"""Ultrasound volumes to teach a segmenter: of phantoms, and of things that are no prostate."""

import numpy as np
from scipy import ndimage

from data_tools.geometry import Grid, Volume
from data_tools.phantoms.anatomy import Anatomy, ellipsoid
from data_tools.phantoms.noise import Noise, Waves, texture
from data_tools.phantoms.probes import RoundProbe
from data_tools.phantoms.tissue import band, inside
from data_tools.phantoms.ultrasound import Examination

_SIDE, _VOXEL_MM = 64, 1.5


class _WarpedProbe(RoundProbe):
    """Also bends the tissue smoothly, so that no gland has exactly the phantoms' formula."""

    def __init__(self, anatomy: Anatomy, rng: np.random.Generator) -> None:
        super().__init__(anatomy, rng)
        self.waves = Waves(rng, 0.016)

    def undeformed(self, points: np.ndarray) -> np.ndarray:
        before = super().undeformed(points)
        # The probe's wall stays where it is.
        free = (self.anatomy.rectum(before) - 1).clip(0, 1)[..., None]
        before += free * self.waves(before)
        return before


def phantom_volume(rng: np.random.Generator) -> tuple[Volume, Volume]:
    """A sweep that runs well past both ends of the gland, and the gland's mask."""
    anatomy = Anatomy(rng)
    examination = Examination(anatomy, rng, _WarpedProbe(anatomy, rng), off_centre_mm=3)
    heights = (np.arange(_SIDE) - _SIDE / 2 + rng.random()) * _VOXEL_MM
    return examination.sweep(heights, 2 * _SIDE, _VOXEL_MM / 2)


def decoy_volume(rng: np.random.Generator) -> Volume:
    """Another organ or a test object under another probe; or else an MR, or mere noise."""
    grid, kind = Grid.cube(np.zeros(3), _SIDE, _VOXEL_MM), rng.random()
    if kind < 0.1:
        return Anatomy(rng).mr(rng)
    if kind < 0.2:
        grain = rng.uniform(0, 2, 3) ** 2
        return Volume((rng.uniform(0, 3) + texture(rng, grid.shape, grain)).clip(0), grid)
    points = grid.points().astype(np.float32)
    if rng.random() < 0.3:  # One frame, over and over.
        points[..., 2] *= rng.uniform(0, 0.3)
    image = _random_organs(points, rng) * _random_beam(points, rng)
    image *= 1 + rng.uniform(0, 0.25) * texture(rng, grid.shape, rng.uniform(0, 0.8))
    return Volume(ndimage.gaussian_filter(image.clip(0), rng.uniform(0, 0.7)), grid)


def _random_organs(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    def noise() -> np.ndarray:
        return Noise(rng, tuple(rng.uniform(3, 25, 3)))(*np.moveaxis(points, -1, 0))

    image = rng.uniform(0.1, 0.5) * (1 + rng.uniform(0.1, 0.6) * noise())
    for index in range(rng.integers(5)):
        centre = rng.uniform(-1, 1, 3) * (35 if index else 10)
        level = ellipsoid(points, centre, rng.uniform(0.7, 1.3, 3) * rng.uniform(10, 36))
        level += rng.uniform(0, 0.05) * noise()
        filling = rng.uniform(0, 0.7) * rng.random() * (1 + rng.uniform(0, 0.5) * noise())
        image += inside(level, rng.uniform(0.02, 0.15)) * (filling - image)
        wall = band(level - 1, rng.uniform(0.03, 0.1)) * (1 + 0.4 * noise()).clip(0)
        image += rng.uniform(-0.3, 0.9) * wall
    return image


def _random_beam(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A narrow sector or a rectangle, which most scanners show hanging from the top."""
    across, depth = points[..., 0], points[..., 1] * (-1 if rng.random() < 0.6 else 1)
    depth = depth + (near := rng.uniform(25, 50))
    behind = rng.uniform(0, 60)
    ranges = np.hypot(across, depth + behind) - behind
    if rng.random() < 0.35:
        seen = (np.abs(across) < rng.uniform(25, 60)) & (depth > 0)
    else:
        seen = (np.abs(np.arctan2(across, depth + behind)) < rng.uniform(0.4, 0.85)) & (ranges > 0)
    return seen * (ranges < near + rng.uniform(25, 60)) * np.exp(-rng.uniform(0, 0.02) * ranges)
