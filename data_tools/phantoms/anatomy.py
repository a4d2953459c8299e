"""A random pelvis as smooth functions of position, and a T2-like MR of it."""

from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.spatial.transform import Rotation

from data_tools.geometry import Grid, Volume
from data_tools.io.provenance import mark_synthetic
from data_tools.phantoms.noise import texture
from data_tools.volumes import write_volume

# Separate random streams, so that no phantom is in two cohorts.
MOTION_STREAM, ULTRASOUND_STREAM, UNSEEN_STREAM, TRAINING_STREAM, VOLUME_STREAM, MR_STREAM = range(
    6
)
_MR_SHAPE, _MR_SPACING = (80, 80, 40), np.array([1.5, 1.5, 3.0])


class Anatomy:
    """Each organ is a level of points (..., 3): under 1 inside, and 1 on its surface."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.scanner_centre = rng.uniform(-30, 30, 3)
        self.centre = self.scanner_centre + rng.uniform([-4, -2, -5], [4, 10, 5])
        # An enlarged gland grows most from front to back.
        growth = rng.uniform(0.77, 1.4) ** np.array([1, 1.3, 1]) * rng.uniform(0.87, 1.13, 3)
        self.radii = np.array([25, 16, 21]) * growth
        # The front grows on its own, so the rest of the outline does not give it away.
        self.front_mm = float(self.radii[1]) * rng.uniform(0.85, 1.55)
        self.axes = Rotation.from_euler("xyz", rng.uniform(-1, 1, 3) * [14, 5, 6], True).as_matrix()
        self.lobes, self.phases = rng.normal(0, 1.8, (5, 3)), rng.uniform(0, 2 * np.pi, 5)
        self.taper = rng.uniform([0, 0], [0.25, 0.25]).tolist()
        self.squareness = rng.uniform([0, -0.3], [0.8, 0.4]).tolist()  # At the back and the front.
        self.bend = rng.uniform(0, 0.4)
        self.rectum_mm, self.wall_mm = rng.uniform(9, 15), rng.uniform(2, 6)
        behind = rng.uniform(0.72, 1.08) * self.radii[1] + self.wall_mm + self.rectum_mm
        self.rectum_centre = self.centre + [rng.uniform(-3, 3), -behind, 0]
        self.bladder_radii = rng.uniform([20, 18, 16], [50, 42, 40])
        # A large gland's base reaches well into the bladder.
        self.bladder_centre = self.centre + [
            rng.uniform(-4, 4),
            rng.uniform(0, 0.5) * self.radii[1] + rng.uniform(0.25, 0.6) * self.bladder_radii[1],
            rng.uniform(-0.1, 0.85) * self.radii[2] + self.bladder_radii[2],
        ]
        self.pubis_gap_mm = rng.uniform(5, 14)

    @property
    def grid(self) -> Grid:
        """The MR's."""
        origin = self.scanner_centre - _MR_SPACING * (np.array(_MR_SHAPE) - 1) / 2
        return Grid(_MR_SHAPE, from_matvec(np.diag(_MR_SPACING), origin))

    def local(self, points: np.ndarray) -> np.ndarray:
        """(3, ...): along the gland's own axes, in which it is about a unit ball."""
        x, y, z = local = _mapped((self.axes / self.radii).T, points, self.centre)
        y -= self.bend * np.minimum(z * z, 1.5)
        y -= (1 - float(self.radii[1]) / self.front_mm) * np.maximum(y, 0)
        # Wider towards the back and the base, like a chestnut.
        x /= 1 - self.taper[0] * y.clip(-1, 1) + self.taper[1] * z.clip(-1, 1)
        return local

    def gland(self, points: np.ndarray, local: np.ndarray | None = None) -> np.ndarray:
        local = self.local(points) if local is None else local
        x, y, z = local * local
        back, front = self.squareness
        squareness = np.where(local[1] < 0, np.float32(back), np.float32(front))
        across = (1 - squareness) * (x + y) + squareness * np.sqrt(x * x + y * y)
        waves = np.tensordot(self.lobes.astype(local.dtype), local, 1).T + np.float32(self.phases)
        rounded = np.sqrt(across + z) * (1 + 0.018 * np.sin(waves.T).sum(axis=0))
        from_wall = (self.rectum(points) - 1) * self.rectum_mm - self.wall_mm
        dent = 1 - from_wall / float(self.radii[1])
        # The larger of the two, with the crease between them smoothed.
        return (rounded + dent + np.sqrt((rounded - dent) ** 2 + 0.01)) / 2

    def transition_zone(self, points: np.ndarray) -> np.ndarray:
        return ellipsoid(points, self.centre + [0, 0.25, 0.1] * self.radii, 0.65 * self.radii)

    def rectum(self, points: np.ndarray) -> np.ndarray:
        return ellipsoid(points, self.rectum_centre, [self.rectum_mm, self.rectum_mm, np.inf])

    def bladder(self, points: np.ndarray) -> np.ndarray:
        return ellipsoid(points, self.bladder_centre, self.bladder_radii)

    def bone(self, points: np.ndarray) -> np.ndarray:
        ahead = [0, self.front_mm + self.pubis_gap_mm + 9, -0.6 * self.radii[2]]
        return ellipsoid(points, self.centre + ahead, [32, 9, 18])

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


def ellipsoid(points: np.ndarray, centre: ArrayLike, radii: ArrayLike) -> np.ndarray:
    x, y, z = _mapped(np.diag(1 / np.asarray(radii)), points, centre)
    return np.sqrt(x * x + y * y + z * z)


def _mapped(matrix: np.ndarray, points: np.ndarray, origin: ArrayLike) -> np.ndarray:
    """`matrix @ (point - origin)` as (3, ...), in the points' own precision."""
    rows = matrix.astype(points.dtype) @ points.reshape(-1, 3).T
    rows -= (matrix @ origin).astype(points.dtype)[:, None]
    return rows.reshape(3, *points.shape[:-1])
