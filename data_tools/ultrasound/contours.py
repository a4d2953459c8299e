"""Six landmarks and the outline through them. Points are (x, y), with y down the screen."""

import numpy as np
import scipy

from data_tools.geometry import without_holes

LANDMARKS = 6
FOUND, MENDED, INCOMPLETE = "ok", "mended", "incomplete"
NO_GLAND, BLANK, UNTRACKED = "no_gland", "blank", "untracked"
STATUSES = (FOUND, MENDED, INCOMPLETE, NO_GLAND, BLANK, UNTRACKED)
USABLE = (FOUND, MENDED)
# The bottom first, then every 60 degrees clockwise on screen.
RAY_ANGLES = np.radians(90 + 60 * np.arange(LANDMARKS))
RAYS = np.column_stack([np.cos(RAY_ANGLES), np.sin(RAY_ANGLES)])
# An outline is sampled along more rays, of which every eighth is a landmark's.
_OUTLINE_ANGLES = np.radians(90 + 7.5 * np.arange(8 * LANDMARKS))
OUTLINE_RAYS = np.column_stack([np.cos(_OUTLINE_ANGLES), np.sin(_OUTLINE_ANGLES)])
# At the tips of a gland, a slice's outline is mostly the mask's own pixel edges.
SMALLEST_SLICE_MM2 = 50.0
_SPECK_SHARE = 0.05  # Of the largest part of a slice.
POINT_COLUMNS = [f"{axis}{number}" for number in range(1, LANDMARKS + 1) for axis in "xy"]
SPACE_COLUMNS = [f"{axis}{number}_mm" for number in range(1, LANDMARKS + 1) for axis in "ras"]


def closed_spline(points: np.ndarray, count: int = 200) -> np.ndarray:
    """`count` points of the periodic cubic spline through `points`, by chord length."""
    loop = np.vstack([points, points[:1]])
    chords = np.maximum(np.linalg.norm(np.diff(loop, axis=0), axis=1), 1e-3)
    knots = np.concatenate([[0], np.cumsum(chords)])
    spline = scipy.interpolate.CubicSpline(knots, loop, bc_type="periodic")
    return spline(np.linspace(0, knots[-1], count, endpoint=False))


def is_clockwise(points: np.ndarray) -> bool:
    """Whether the points go once round their centre, each further clockwise than the last."""
    steps = np.diff(_angles(points), append=_angles(points)[0]) % (2 * np.pi)
    return bool(np.isclose(steps.sum(), 2 * np.pi) and steps.min() > 0)


def heading(points: np.ndarray) -> complex:
    """How far the points are turned from `RAYS`, as a complex number of length 1."""
    return complex(np.exp(1j * np.angle(np.exp(1j * (_angles(points) - RAY_ANGLES)).sum())))


def slice_of_gland(mask: np.ndarray) -> np.ndarray:
    """A frame's mask in one piece: without specks, and filled in between any other parts."""
    parts, count = scipy.ndimage.label(mask, np.ones((3, 3)))
    if count > 1:
        sizes = np.bincount(parts.ravel())[1:]
        kept = sizes >= _SPECK_SHARE * sizes.max()
        mask = np.append(False, kept)[parts]
        if kept.sum() > 1:
            from skimage.morphology import convex_hull_image

            return convex_hull_image(mask, offset_coordinates=False) | mask
    return without_holes(mask > 0)


def landmarks_of_mask(mask: np.ndarray, directions: np.ndarray = RAYS) -> np.ndarray:
    """Where rays from the centroid of the mask last leave it."""
    gland = slice_of_gland(mask)
    inside = np.argwhere(gland)
    centroid = inside.mean(axis=0)[::-1]
    lengths = np.arange(0, np.linalg.norm(inside[:, ::-1] - centroid, axis=1).max() + 1, 0.05)
    units = directions / np.linalg.norm(directions, axis=1, keepdims=True)
    rays = centroid + units[:, None] * lengths[:, None]
    values = scipy.ndimage.map_coordinates(gland, rays.T[::-1], float, 1, "grid-constant").T
    last = np.where(values >= 0.5, lengths, 0).max(axis=1)
    return centroid + units * (last[:, None] + 0.025)


def landmarks_of(annotation: np.ndarray) -> np.ndarray:
    """Of six points, or of an outline on `OUTLINE_RAYS`."""
    return annotation[:: len(annotation) // LANDMARKS]


def outline_on_rays(points: np.ndarray) -> np.ndarray | None:
    """If the points lie on `RAYS`, as a mask's do, where their spline meets `OUTLINE_RAYS`."""
    normals = RAYS @ [[0, 1], [-1, 0]]
    centre = np.linalg.lstsq(normals, np.vecdot(normals, points))[0]
    offsets = points - centre
    if np.abs(np.vecdot(normals, offsets)).max() > 0.05 or np.vecdot(RAYS, offsets).min() <= 0:
        return None
    x, y = (closed_spline(points) - centre).T
    radii = np.interp(_OUTLINE_ANGLES, np.arctan2(y, x), np.hypot(x, y), period=2 * np.pi)
    return centre + radii[:, None] * OUTLINE_RAYS


def landmarks_after_rotation(outline: np.ndarray, angle: float) -> np.ndarray:
    """The points of an outline that lie on `RAYS` once it has turned clockwise on screen."""
    along = [
        np.interp(RAY_ANGLES - angle, _OUTLINE_ANGLES, xy, period=2 * np.pi) for xy in outline.T
    ]
    return np.column_stack(along)


def _angles(points: np.ndarray) -> np.ndarray:
    x, y = (points - points.mean(axis=0)).T
    return np.arctan2(y, x)
