"""The gland's surface as triangles."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.measure import marching_cubes

from data_tools.errors import InputError
from data_tools.geometry import Grid, Volume, largest_part

# Enough to hide the steps between MR slices, and to shrink a gland by only about 0.1 mm.
_SMOOTHING_MM = 1.2
_CELLS_ACROSS = 24
_LONGEST_GLAND_MM = 200


@dataclass(frozen=True, eq=False)
class Surface:
    vertices: np.ndarray  # (vertices, 3)
    faces: np.ndarray  # (faces, 3)

    def normals(self) -> np.ndarray:
        """Outward unit normals at the vertices."""
        corners = self.faces.T
        a, b, c = self.vertices.T.take(corners, axis=1).swapaxes(0, 1)
        of_faces = np.tile(np.cross(b - a, c - a, axis=0), 3)
        sums = np.column_stack([np.bincount(corners.ravel(), part) for part in of_faces])
        return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-12)

    def bounds(self) -> np.ndarray:
        return np.stack([self.vertices.min(axis=0), self.vertices.max(axis=0)])

    def distances(self, points: np.ndarray) -> np.ndarray:
        """From each point to the surface, taken as a flat disc round each vertex."""
        straight, nearest = KDTree(self.vertices).query(points)
        across = np.vecdot(points - self.vertices[nearest], self.normals()[nearest])
        a, b, _ = self.vertices[self.faces.T]
        disc = 0.7 * np.linalg.norm(b - a, axis=1).mean()
        along = np.sqrt(np.maximum(straight**2 - across**2, 0))
        return np.hypot(across, np.maximum(along - disc, 0))

    def cut(self, point: np.ndarray, normal: np.ndarray) -> np.ndarray:
        """(segments, 2, 3): where a plane crosses the triangles."""
        starts = self.vertices[self.faces]
        ends = np.roll(starts, -1, axis=1)
        before, after = (starts - point) @ normal, (ends - point) @ normal
        crossed = (before > 0) != (after > 0)
        share = (before[crossed] / (before - after)[crossed])[:, None]
        return (starts[crossed] + share * (ends - starts)[crossed]).reshape(-1, 2, 3)


def box_round(points: np.ndarray, spacing: np.ndarray | float, margin_mm: float = 6.0) -> Grid:
    low, steps = points.min(axis=0) - margin_mm, np.broadcast_to(spacing, 3)
    shape = np.ceil((points.max(axis=0) + margin_mm - low) / steps).astype(int) + 1
    return Grid(tuple(shape), from_matvec(np.diag(steps), low))


def smooth_gland(mask: Volume, name: object = "The mask") -> Volume:
    """The largest part of the mask on a 1 mm grid, with the surface at 0.5."""
    (box,) = ndimage.find_objects((mask.array > 0).astype(np.uint8))
    cropped = mask.grid.cropped(box)
    largest = Volume(largest_part(mask.array[box] > 0), cropped)
    grid = box_round(largest.points_inside(), 1.0)
    if max(grid.shape) > _LONGEST_GLAND_MM:
        raise InputError(f"{name}: is over {_LONGEST_GLAND_MM} mm long, so it is no gland in mm.")
    to_mask = np.linalg.inv(cropped.affine) @ grid.affine
    values = ndimage.affine_transform(
        largest.array, to_mask, 0, grid.shape, np.float32, 1, "grid-constant"
    )
    smooth = ndimage.gaussian_filter(values, _SMOOTHING_MM)
    if smooth.max() < 0.99:
        raise InputError(f"{name}: is too small to be a gland.")
    return Volume(smooth, grid)


def surface_of(gland: Volume) -> Surface:
    step = max(1, round(max(gland.grid.shape) / _CELLS_ACROSS))
    indices, faces, _, _ = marching_cubes(
        gland.array, 0.5, gradient_direction="ascent", step_size=step
    )
    return Surface(gland.grid.to_mm(indices), faces.astype(np.intp))


def on_cut(points: np.ndarray, mask: Volume) -> np.ndarray:
    """Which points of a mask's surface lie where it runs off its volume."""
    rim = mask.array > 0
    rim[1:-1, 1:-1, 1:-1] = False
    if not rim.any():
        return np.zeros(len(points), bool)
    reach = np.linalg.norm(mask.grid.spacing) / 2 + _SMOOTHING_MM
    return KDTree(mask.grid.to_mm(np.argwhere(rim))).query(points)[0] < reach
