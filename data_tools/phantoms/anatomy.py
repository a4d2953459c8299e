"""A random pelvis as smooth functions of position, and a T2-like MR of it."""

from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from data_tools.geometry import Grid, Volume
from data_tools.io.synthetic import mark_synthetic
from data_tools.volumes import write_volume

# Separate random streams, so that no phantom is in two cohorts.
MOTION_STREAM, ULTRASOUND_STREAM, UNSEEN_STREAM = 0, 1, 2
_MR_SHAPE, _MR_SPACING = (80, 80, 40), np.array([1.5, 1.5, 3.0])


def texture(rng: np.random.Generator, shape: tuple[int, ...], pixels: object) -> np.ndarray:
    """Smooth noise of unit variance, with features about `pixels` wide."""
    noise = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), pixels, mode="wrap")
    return noise / noise.std()


class Anatomy:
    """Each organ is a level of points (..., 3): under 1 inside, and 1 on its surface."""

    def __init__(self, rng: np.random.Generator) -> None:
        scanner_centre = rng.uniform(-30, 30, 3)
        origin = scanner_centre - _MR_SPACING * (np.array(_MR_SHAPE) - 1) / 2
        self.grid = Grid(_MR_SHAPE, from_matvec(np.diag(_MR_SPACING), origin))
        self.centre = scanner_centre + rng.uniform([-4, -2, -5], [4, 10, 5])
        self.radii = np.array([23, 17, 20]) * rng.uniform(0.8, 1.25) * rng.uniform(0.88, 1.12, 3)
        self.axes = Rotation.from_euler("xz", rng.uniform(-1, 1, 2) * [12, 6], True).as_matrix()
        self.lobes, self.phases = rng.normal(0, 1.8, (3, 5)), rng.uniform(0, 2 * np.pi, 5)
        self.taper = rng.uniform(0.05, 0.25, 2)
        self.rectum_mm = rng.uniform(9, 15)
        behind = 0.88 * self.radii[1] + 3 + self.rectum_mm
        self.rectum_centre = self.centre + [rng.uniform(-3, 3), -behind, 0]
        self.bladder_radii = rng.uniform(18, 32, 3)
        self.pubis_gap_mm = rng.uniform(6, 14)
        # The front grows on its own, so the rest of the outline does not give it away.
        self.front_mm = self.radii[1] * rng.uniform(0.8, 1.6)

    def gland(self, points: np.ndarray) -> np.ndarray:
        local = (points - self.centre) @ self.axes / self.radii
        local[..., 1] *= np.where(local[..., 1] > 0, self.radii[1] / self.front_mm, 1)
        # Wider towards the back and the base, like a chestnut.
        local[..., 0] /= 1 + np.clip(local[..., 1:], -1, 1) @ (self.taper * [-1, 1])
        bumps = 0.025 * np.sin(local @ self.lobes + self.phases).sum(axis=-1)
        from_wall = (self.rectum(points) - 1) * self.rectum_mm - 3
        rounded = np.sqrt(np.vecdot(local, local)) * (1 + bumps)
        return np.maximum(rounded, 1 - from_wall / self.radii[1])

    def transition_zone(self, points: np.ndarray) -> np.ndarray:
        return _ellipsoid(points, self.centre + [0, 0.25, 0.1] * self.radii, 0.65 * self.radii)

    def rectum(self, points: np.ndarray) -> np.ndarray:
        return np.hypot(*np.moveaxis(points - self.rectum_centre, -1, 0)[:2]) / self.rectum_mm

    def bladder(self, points: np.ndarray) -> np.ndarray:
        above = [0, 0.7 * self.radii[1], 0.85 * self.radii[2] + self.bladder_radii[2]]
        return _ellipsoid(points, self.centre + above, self.bladder_radii)

    def bone(self, points: np.ndarray) -> np.ndarray:
        ahead = [0, self.front_mm + self.pubis_gap_mm + 9, -0.6 * self.radii[2]]
        return _ellipsoid(points, self.centre + ahead, np.array([32.0, 9, 18]))

    def masks(self) -> dict[str, Volume]:
        points = self.grid.points()
        organs = {"gland": self.gland, "rectum": self.rectum, "bone": self.bone}
        return {name: Volume(level(points) < 1, self.grid) for name, level in organs.items()}

    def mr(self, rng: np.random.Generator) -> Volume:
        points, shape = self.grid.points(), self.grid.shape
        image = 0.55 + 0.12 * texture(rng, shape, (2, 2, 1.5))
        gland, rectum = self.gland(points), self.rectum(points)
        nodules = 0.45 + 0.1 * texture(rng, shape, (1.2, 1.2, 0.6))
        for where, signal in (
            (self.bladder(points) < 1.12, 0.2),
            (self.bladder(points) < 1, 1.0),
            (self.bone(points) < 1.15, 0.08),
            (self.bone(points) < 0.85, 0.45),
            (gland < 1.06, 0.2),
            (gland < 1, rng.uniform(0.7, 0.95)),
            ((gland < 1) & (self.transition_zone(points) < 1), nodules),
            (rectum < 1.2, 0.25),
            (rectum < 1, 0.04),
        ):
            image = np.where(where, signal, image)
        image = ndimage.gaussian_filter(image, 0.5) * np.exp(
            0.12 * texture(rng, shape, (14, 14, 7))
        )
        real, imaginary = rng.normal(0, 0.03, (2, *shape))
        return Volume((1000 * np.hypot(image + real, imaginary)).astype(np.int16), self.grid)

    def write(self, folder: Path, rng: np.random.Generator) -> None:
        """A patient folder, as `simulate_motion` reads it."""
        write_volume(folder / "mr.nii.gz", self.mr(rng))
        for name, mask in self.masks().items():
            write_volume(folder / f"{name}.nii.gz", Volume(mask.array.astype(np.uint8), self.grid))
        mark_synthetic(folder)


def _ellipsoid(points: np.ndarray, centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
    local = (points - centre) / radii
    return np.sqrt(np.vecdot(local, local))
