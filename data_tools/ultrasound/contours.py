"""Six landmarks and the outline through them. Points are (x, y), with y down the screen."""

import numpy as np
from scipy import ndimage
from scipy.interpolate import CubicSpline
from skimage.draw import polygon2mask

from data_tools.geometry import largest_part

LANDMARKS = 6
STATUSES = FOUND, NO_GLAND, BLANK, UNTRACKED = "ok", "no_gland", "blank", "untracked"
# The bottom first, then every 60 degrees clockwise on screen.
RAY_ANGLES = np.radians(90 + 60 * np.arange(LANDMARKS))
RAYS = np.column_stack([np.cos(RAY_ANGLES), np.sin(RAY_ANGLES)])
POINT_COLUMNS = [f"{axis}{number}" for number in range(1, LANDMARKS + 1) for axis in "xy"]
SPACE_COLUMNS = [f"{axis}{number}_mm" for number in range(1, LANDMARKS + 1) for axis in "ras"]


def closed_spline(points: np.ndarray, count: int = 200) -> np.ndarray:
    """`count` points of the periodic cubic spline through `points`, by chord length."""
    loop = np.vstack([points, points[:1]])
    chords = np.maximum(np.linalg.norm(np.diff(loop, axis=0), axis=1), 1e-3)
    knots = np.concatenate([[0], np.cumsum(chords)])
    spline = CubicSpline(knots, loop, bc_type="periodic")
    return spline(np.linspace(0, knots[-1], count, endpoint=False))


def fill(outline: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The pixels whose centres lie inside the outline."""
    return polygon2mask(shape, outline[:, ::-1])


def is_clockwise(points: np.ndarray) -> bool:
    """Whether the points go once round their centre, each further clockwise than the last."""
    steps = np.diff(_angles(points), append=_angles(points)[0]) % (2 * np.pi)
    return bool(np.isclose(steps.sum(), 2 * np.pi) and steps.min() > 0)


def heading(points: np.ndarray) -> complex:
    """How far the points are turned from `RAYS`, as a complex number of length 1."""
    return complex(np.exp(1j * np.angle(np.exp(1j * (_angles(points) - RAY_ANGLES)).sum())))


def landmarks_of_mask(mask: np.ndarray, directions: np.ndarray = RAYS) -> np.ndarray:
    """Where rays from the centroid of the mask's largest part last leave it."""
    gland = largest_part(mask)
    centroid = np.argwhere(gland).mean(axis=0)[::-1]
    lengths = np.arange(0, np.hypot(*mask.shape), 0.05)
    units = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    rays = centroid + units[:, None] * lengths[:, None]
    values = ndimage.map_coordinates(gland, rays.T[::-1], float, 1, "grid-constant").T
    last = np.where(values >= 0.5, lengths, 0).max(axis=1)
    return centroid + units * (last[:, None] + 0.025)


def _angles(points: np.ndarray) -> np.ndarray:
    x, y = (points - points.mean(axis=0)).T
    return np.arctan2(y, x)
