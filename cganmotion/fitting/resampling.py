"""Spreads points evenly over the surface that they lie on, so that their number does not matter."""

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.distance import cdist

_LEAST_POINTS, _MOST_POINTS, _EVEN_POINTS = 50, 700, 1500
_MOST_ROUGHNESS_MM = 0.8
_WIDEST_GAP = np.radians(20)
# A Matern 3/2 process for the radius in each direction: its length on the unit sphere, and noise.
_LENGTH, _NUGGET = 1.0, 1e-3


def sphere_directions(count: int) -> np.ndarray:
    """The Fibonacci lattice."""
    steps = np.arange(count) + 0.5
    heights, angles = 1 - 2 * steps / count, steps * np.pi * (3 - np.sqrt(5))
    rings = np.sqrt(1 - heights**2)
    return np.column_stack([rings * np.cos(angles), rings * np.sin(angles), heights])


def evenly_spread(points: np.ndarray, centre: np.ndarray) -> np.ndarray | None:
    """For points in random order. None if they are too few, or too noisy to lie on one surface."""
    known = points[:_MOST_POINTS]
    radii = np.linalg.norm(known - centre, axis=1)
    if len(known) < _LEAST_POINTS or not radii.all():
        return None
    directions = (known - centre) / radii[:, None]
    precision = np.linalg.inv(_matern(directions, directions) + _NUGGET * np.eye(len(known)))
    dual = precision @ (radii - radii.mean())
    left_out_errors = dual / np.diag(precision)
    if np.sqrt(np.mean(left_out_errors**2)) > _MOST_ROUGHNESS_MM:
        return None

    # Only triangles between neighbouring points are filled in, so holes stay holes.
    hull = ConvexHull(directions, qhull_options="QJ")
    small = hull.simplices[-hull.equations[:, 3] > np.cos(_WIDEST_GAP)]
    corners, even = directions[small], sphere_directions(_EVEN_POINTS)
    edges = np.cross(corners, np.roll(corners, 1, axis=1))
    edges *= np.sign(np.vecdot(edges, corners.sum(axis=1, keepdims=True)))[..., None]
    inner_side = (edges.reshape(-1, 3) @ even.T > 0).reshape(-1, 3, len(even))
    even = even[inner_side.all(axis=1).any(axis=0)]
    filled = centre + even * (radii.mean() + _matern(even, directions) @ dual)[:, None]
    return np.concatenate([filled, np.delete(known, small.ravel(), axis=0)])


def _matern(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    scaled = np.sqrt(3) / _LENGTH * cdist(first, second)
    return (1 + scaled) * np.exp(-scaled)
