"""The six landmarks that a row of the table gives: as points, Slicer markups or a mask."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data_tools.errors import InputError
from data_tools.geometry import without_holes
from data_tools.io.segmentations import read_segments
from data_tools.io.tables import Row
from data_tools.markups import read_markups
from data_tools.sweeps import Sweep
from data_tools.ultrasound.contours import (
    LANDMARKS,
    OUTLINE_RAYS,
    POINT_COLUMNS,
    SMALLEST_SLICE_MM2,
    landmarks_of_mask,
    slice_of_gland,
)
from data_tools.ultrasound.masks import grid_for, read_sweep_mask

log = logging.getLogger(__name__)

_MOST_FILLED = 1.3


def read_annotations(row: Row, sweep: Sweep, labels: Sequence[str] = ()) -> dict[int, np.ndarray]:
    """By frame, in the image's own pixels: six points, or a mask's outline on `OUTLINE_RAYS`."""
    frame = named_frame(row, sweep)
    if any(row.text(column) for column in POINT_COLUMNS):
        points = np.array([row.number(column) for column in POINT_COLUMNS])
        return {_one(frame): points.reshape(LANDMARKS, 2)}
    # A closed curve's control points are an outline, and no landmarks, even if they number six.
    if row.text("markups") and read_segments(row.path("markups")) is None:
        return _from_markups(row, sweep, frame)
    for column in filter(row.text, ("markups", "mask")):
        path = row.path(column)
        return _from_mask(
            path, read_sweep_mask(path, sweep, labels, row.path("image")), sweep, frame
        )
    raise InputError("gives no landmarks. Fill in x1 to y6, markups or mask.")


def ways_given(row: Row) -> list[str]:
    """The ways in which the row gives its landmarks. The first is used."""
    columns = {"x1 to y6": POINT_COLUMNS, "markups": ["markups"], "mask": ["mask"]}
    return [way for way, names in columns.items() if any(map(row.text, names))]


def named_frame(row: Row, sweep: Sweep) -> int | None:
    if len(sweep.frames) == 1:
        return 0
    if not row.text("frame"):
        return None
    if row.index("frame") >= len(sweep.frames):
        raise InputError(f"frame is {row.index('frame')}; they run 0 to {len(sweep.frames) - 1}.")
    return row.index("frame")


def _one(frame: int | None) -> int:
    if frame is None:
        raise InputError("the image has several frames. Say which in a column `frame`, from 0.")
    return frame


def _from_markups(row: Row, sweep: Sweep, frame: int | None) -> dict[int, np.ndarray]:
    path = row.path("markups")
    points = read_markups(path).points
    grid = grid_for(path, sweep)
    if len(points) % LANDMARKS:
        raise InputError(f"{path}: has {len(points)} placed points; a frame needs {LANDMARKS}.")
    if not grid.contains(points).all():
        raise InputError(f"{path}: a point lies outside the image. Is it of this image?")
    found = {}
    for indices in grid.to_index(points).reshape(-1, LANDMARKS, 3):
        index = min(max(round(indices[:, 2].mean()), 0), len(sweep.frames) - 1)
        if np.abs(indices[:, 2] - index).max() > 0.51 or index in found:
            raise InputError(f"{path}: each six points must lie in one axial frame of their own.")
        found[index] = indices[:, :2]
    if frame is not None and frame not in found:
        raise InputError(f"{path}: has no points in frame {frame}.")
    return found if frame is None else {frame: found[frame]}


def _from_mask(
    path: Path, masks: np.ndarray, sweep: Sweep, frame: int | None
) -> dict[int, np.ndarray]:
    whole = frame is None and len(masks) > 1
    if whole:
        painted = {int(index): masks[index] for index in np.flatnonzero(masks.any(axis=(1, 2)))}
    else:
        painted = {_one(frame): masks[_one(frame) if len(masks) > 1 else 0]}
    least = SMALLEST_SLICE_MM2 / sweep.spacing.prod() if whole else 1
    large = {index: mask for index, mask in painted.items() if mask.sum() >= least}
    if not large:
        raise InputError(f"{path}: the mask is empty, or misses the image.")
    chosen = {index: slice_of_gland(mask) for index, mask in large.items()}
    specks = sum(bool((large[index] & ~mask).any()) for index, mask in chosen.items())
    # Between two lobes, no ray meets an outline that anyone drew.
    chosen = {
        index: mask
        for index, mask in chosen.items()
        if mask.sum() < _MOST_FILLED * without_holes(large[index]).sum()
    }
    if not chosen:
        raise InputError(f"{path}: the mask has separate parts, which one outline cannot follow.")
    for count, what in (
        (len(painted) - len(large), f"frames with under {SMALLEST_SLICE_MM2:g} mm2 of gland"),
        (len(large) - len(chosen), "frames in which the gland has separate parts"),
        (specks, "frames' specks"),
    ):
        if count:
            log.info("%s: left out %d %s.", path, count, what)
    if any(mask[0, 0] and mask[0, -1] and mask[-1, 0] for mask in chosen.values()):
        raise InputError(f"{path}: the mask fills the corners. The background must be 0.")
    directions = OUTLINE_RAYS @ sweep.to_screen / sweep.spacing
    return {index: landmarks_of_mask(mask, directions) for index, mask in chosen.items()}
