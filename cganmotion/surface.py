"""The gland's surface as triangles."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage
from skimage.measure import marching_cubes

from data_tools.geometry import Grid, Volume

# Enough to hide the steps between MR slices, and to shrink a gland by only about 0.1 mm.
_SMOOTHING_MM = 1.2
_MARGIN_MM = 6.0
_CELLS_ACROSS = 28


@dataclass(frozen=True, eq=False)
class Surface:
    vertices: np.ndarray  # (vertices, 3)
    faces: np.ndarray  # (faces, 3)

    def normals(self) -> np.ndarray:
        """Unit normals at the vertices."""
        a, b, c = self.vertices[self.faces.T]
        of_faces = np.repeat(np.cross(b - a, c - a), 3, axis=0)
        sums = np.column_stack([np.bincount(self.faces.ravel(), part) for part in of_faces.T])
        return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-12)

    def cut(self, point: np.ndarray, normal: np.ndarray) -> np.ndarray:
        """(segments, 2, 3): where a plane crosses the triangles."""
        starts = self.vertices[self.faces]
        ends = np.roll(starts, -1, axis=1)
        before, after = (starts - point) @ normal, (ends - point) @ normal
        crossed = (before > 0) != (after > 0)
        share = (before[crossed] / (before - after)[crossed])[:, None]
        return (starts[crossed] + share * (ends - starts)[crossed]).reshape(-1, 2, 3)


def box_round(points: np.ndarray, spacing: np.ndarray | float) -> Grid:
    low, steps = points.min(axis=0) - _MARGIN_MM, np.broadcast_to(spacing, 3)
    shape = np.ceil((points.max(axis=0) + _MARGIN_MM - low) / steps).astype(int) + 1
    return Grid(tuple(shape), from_matvec(np.diag(steps), low))


def smooth_gland(mask: Volume) -> Volume:
    """The largest part of the mask on a 1 mm grid, with the surface at 0.5."""
    parts, _ = ndimage.label(mask.array)
    largest = ndimage.binary_fill_holes(parts == 1 + np.bincount(parts.ravel())[1:].argmax())
    grid = box_round(mask.grid.to_mm(np.argwhere(largest)), 1.0)
    values = Volume(largest, mask.grid).at(grid.points(), outside=0.0)
    return Volume(ndimage.gaussian_filter(values, _SMOOTHING_MM), grid)


def surface_of(gland: Volume) -> Surface:
    step = max(1, round(max(gland.grid.shape) / _CELLS_ACROSS))
    indices, faces, _, _ = marching_cubes(gland.array, 0.5, step_size=step)
    return Surface(gland.grid.to_mm(indices), faces)
