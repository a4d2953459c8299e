"""A gland whose front, back, apex and base all differ, and known ways to deform it."""

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from data_tools.geometry import Grid, Volume

CENTRE = np.array([12.0, -20.0, 7.0])
TARGETS = CENTRE + np.array([[10, -4, 3], [-8, 5, -6.0]])
SHIFT = np.array([80, -40, 25.0])


def moved_by(degrees=(3, -2, 4), stretch=(0.08, -0.07, 0.03)):
    matrix = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * np.add(1, stretch)
    return from_matvec(matrix, SHIFT - matrix @ CENTRE)


MOTION = moved_by()


def radius(directions, size=1.0):
    """An ellipsoid that is dented at the back and tapers to the apex."""
    x, y, z = np.moveaxis(directions, -1, 0)
    dent = 0.3 * np.exp(-((x / 0.4) ** 2)) * np.clip(-y, 0, 1) ** 2
    taper = 0.3 * z * (x**2 + y**2)
    return size * (1 - dent + taper) / np.linalg.norm(directions / [22, 16, 19], axis=-1)


def gland(grid, motion=None, size=1.0):
    points = grid.points() if motion is None else apply_affine(np.linalg.inv(motion), grid.points())
    lengths = np.linalg.norm(points - CENTRE, axis=-1) + 1e-9
    directions = (points - CENTRE + 1e-9) / lengths[..., None]
    return Volume(np.uint8(lengths < radius(directions, size)), grid)


def surface_points(count=300, noise=0.5, seed=0, motion=MOTION):
    rng = np.random.default_rng(seed)
    directions = rng.normal(size=(count, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    points = CENTRE + directions * radius(directions)[:, None]
    return apply_affine(motion, points) + rng.normal(0, noise, (count, 3))


def ultrasound_grid(shape=(70, 50, 40)):
    """It ends 27 mm below the gland's centre, and 32 above unless it has fewer frames."""
    return Grid(shape, from_matvec(np.diag([-0.9, 1.1, 1.5]), SHIFT - [-31, 27, 27]))


def stored_as_pls(array):
    """From axes that run to R, A and S."""
    return array.swapaxes(0, 1)[::-1, ::-1]


def write_stacked_pair(folder, name, seed, scans=("moving", "fixed"), slip=(0, 0, 0), noise=0.0):
    """One pair as DeepReg or muRegPro stores it. In ultrasound, tissue is `slip` further on."""
    rng = np.random.default_rng(seed)
    size, motion = rng.uniform(0.9, 1.1), moved_by(rng.normal(0, 3, 3), rng.normal(0, 0.04, 3))
    before = CENTRE + rng.uniform(-8, 8, (4, 3)) + [[0, 0, -8], [0, 0, 8], [0, 0, 0], [0, 0, 0]]
    after = apply_affine(motion, before) + slip + rng.normal(0, noise, before.shape)
    for scan, centre, moved, landmarks in zip(
        scans, (CENTRE, SHIFT), (None, motion), (before, after), strict=True
    ):
        grid = Grid.cube(centre, 40, 1.6)
        mask = gland(grid, moved, size).array
        balls = [np.linalg.norm(grid.points() - one, axis=-1) < 3.5 for one in landmarks]
        labels = np.stack([mask, *balls, 0 * mask], axis=-1)
        for kind, array in (("images", 100 * mask + 20), ("labels", labels)):
            path = folder / f"{scan}_{kind}" / f"{name}.nii.gz"
            path.parent.mkdir(parents=True, exist_ok=True)
            nib.save(nib.Nifti1Image(stored_as_pls(array), np.diag([1.6, 1.6, 1.6, 1])), path)
    return before - CENTRE, after - SHIFT
