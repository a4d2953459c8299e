"""A volume from frames that each have a pose of their own."""

import numpy as np
import scipy
from nibabel.affines import apply_affine, from_matvec

from data_tools.geometry import Grid, Volume

_FINEST_MM, _MOST_VOXELS_ACROSS = 0.5, 200
_WIDEST_GAP_MM = 10.0


def compounded(frames: np.ndarray, poses: np.ndarray) -> Volume:
    """Each voxel between the frames takes the nearest pixel."""
    tracked = np.flatnonzero(np.isfinite(poses).all(axis=(1, 2)))
    rows, columns = frames.shape[1:]
    edges = [[x, y, 0] for x in (0, columns - 1) for y in (0, rows - 1)]
    corners = np.array([apply_affine(poses[index], edges) for index in tracked])
    low, extent = corners.min(axis=(0, 1)), np.ptp(corners, axis=(0, 1))
    pixel_mm = np.linalg.norm(poses[tracked[0], :3, :2], axis=0)
    voxel_mm = max(_FINEST_MM, extent.max() / _MOST_VOXELS_ACROSS)
    shape = tuple(np.rint(extent / voxel_mm).astype(int) + 1)
    grid = Grid(shape, from_matvec(voxel_mm * np.eye(3), low))

    across, down = np.maximum(voxel_mm / 2 // pixel_mm, 1).astype(int)
    y, x = np.mgrid[:rows:down, :columns:across]
    pixels, values = np.stack([x, y, 0 * x], axis=-1), np.full(shape, np.nan, np.float32)
    for index in tracked:
        voxels = np.rint(apply_affine(np.linalg.inv(grid.affine) @ poses[index], pixels)).astype(
            int
        )
        values[tuple(np.moveaxis(voxels, -1, 0))] = frames[index, ::down, ::across]
    gap_mm = np.linalg.norm(np.diff(corners, axis=0), axis=-1).max(initial=0)
    reach = min(gap_mm, _WIDEST_GAP_MM) / 2 + pixel_mm.max() + voxel_mm
    distances, nearest = scipy.ndimage.distance_transform_edt(
        np.isnan(values), voxel_mm, True, True
    )
    return Volume(np.where(distances <= reach, values[tuple(nearest)], 0), grid)
