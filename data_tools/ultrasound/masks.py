"""The gland in each frame of a sweep, from a mask or outlines of any format."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from nibabel.orientations import aff2axcodes

from data_tools.errors import InputError
from data_tools.frame_files import read_frames
from data_tools.geometry import Grid, Volume
from data_tools.io.drawings import DRAWING_SUFFIXES, read_drawing
from data_tools.io.files import has_suffix
from data_tools.io.frames import regular_affine
from data_tools.io.labels import select
from data_tools.io.outlines import Structure, drawn_on
from data_tools.io.segmentations import read_organ
from data_tools.settings import SweepGeometry
from data_tools.sweeps import Sweep

log = logging.getLogger(__name__)

_MOST_OUTSIDE = 0.25


def read_sweep_mask(
    path: Path, sweep: Sweep, labels: Sequence[str] = (), image: Path = Path()
) -> np.ndarray:
    """(frames or 1, rows, columns). A mask with a place in space is put there.

    `image` is the sweep's file, by which an export of many images knows it.
    """
    if (segment := read_organ(path, labels)) is not None:
        mask, structures = segment
        return _drawn(path, structures, sweep) if structures else _on_frames(path, mask(), sweep)
    if has_suffix(path, DRAWING_SUFFIXES):
        return read_drawing(path, image, sweep.frames.shape, labels, sweep.files)
    stored = read_frames(path, SweepGeometry(), as_labels=True)
    masks = select(path, stored.pixels, labels, indexed=stored.indexed)
    affine = regular_affine(stored.poses) if stored.poses is not None else None
    if affine is not None and stored.anatomical:
        return _on_frames(path, Volume(masks.T, Grid(masks.shape[::-1], affine)), sweep)
    return _pixel_for_pixel(path, masks, sweep)


def _on_frames(path: Path, mask: Volume, sweep: Sweep) -> np.ndarray:
    if not sweep.is_placed:
        # ITK and Slicer give such an image LPS axes. Other programs flip its rows or columns.
        axes = "".join(aff2axcodes(mask.grid.affine))
        if axes != "LPS" and (axes != "LPI" or mask.grid.shape[2] > 1):
            raise InputError(
                f"{path}: has {axes} axes, but its image has no position in space, so whether its "
                "rows and columns are flipped is unknown. Save the image from the program that "
                "drew the mask, in the same format, and list that."
            )
        return _pixel_for_pixel(path, mask.array.T, sweep)
    if sweep.grid and sweep.grid.matches(mask.grid):
        return mask.array.T
    if sweep.grid:
        _check_lies_on(path, mask, sweep.grid)
    pixels = np.moveaxis(np.indices(sweep.frames.shape[1:])[::-1], 0, -1).astype(float)
    masks = np.zeros(sweep.frames.shape, bool)
    for frame in range(len(masks)):
        if np.isfinite(points := sweep.to_mm(pixels, frame)).all():
            masks[frame] = mask.at(points, outside=0.0) > 0.5
    return masks


def _pixel_for_pixel(path: Path, masks: np.ndarray, sweep: Sweep) -> np.ndarray:
    if masks.shape[1:] != sweep.frames.shape[1:] or len(masks) not in (1, len(sweep.frames)):
        raise InputError(f"{path}: has shape {masks.shape}, but its image {sweep.frames.shape}.")
    return masks


def _check_lies_on(path: Path, mask: Volume, grid: Grid) -> None:
    """A mask of its image's shape was drawn on it, so it takes up the same box."""
    shift = np.abs(mask.grid.bounds() - grid.bounds()).max()
    moved = mask.grid.shape == grid.shape and shift > grid.spacing.max() / 2
    # It may go on beyond the first and last frame, as that of a whole gland does round one slice.
    indices = grid.to_index(mask.points_inside())
    within = (indices >= -0.5) & (indices <= np.array(grid.shape) - 0.5)
    outside = (within[:, 2] & ~within.all(axis=1)).sum() / max(within[:, 2].sum(), 1)
    if moved or outside > _MOST_OUTSIDE:
        raise InputError(
            f"{path}: does not lie on its image. It has {mask.grid}, and the image {grid}. "
            "If it was drawn on that image, copy the image's header onto it."
        )
    if outside > 0.01:
        log.warning("%s: left out the %.0f%% that lies beside its image.", path, 100 * outside)


def _drawn(path: Path, structures: Sequence[Structure], sweep: Sweep) -> np.ndarray:
    grid = grid_for(path, sweep)
    for outline in (outline for structure in structures for outline in structure):
        heights = grid.to_index(outline)[:, 2]
        frame = round(heights.mean())
        if np.abs(heights - frame).max() > 0.51 or not 0 <= frame < len(sweep.frames):
            raise InputError(f"{path}: each outline must lie in one axial frame of the image.")
    return drawn_on(grid, structures).T


def grid_for(path: Path, sweep: Sweep) -> Grid:
    """The sweep's grid, to find annotations in mm on."""
    if sweep.grid is None:
        raise InputError(
            f"{path}: is in mm, but its image is not a volume with a position in space. Save the "
            "image from the same Slicer scene as NRRD, and list that."
        )
    return sweep.grid
