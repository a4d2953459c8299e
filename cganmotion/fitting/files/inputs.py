"""Reads the boundary that `fit_motion` is given: a mask, detected points, or a point list."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from skimage.measure import find_contours

from cganmotion.fitting.boundary import MOST_POINTS, Boundary
from data_tools.errors import InputError, Problems
from data_tools.frame_files import is_sweep, read_frames
from data_tools.geometry import Volume
from data_tools.io.files import has_suffix
from data_tools.io.frames import Frames
from data_tools.io.labels import select
from data_tools.io.point_lists import MARKUPS_SUFFIXES, POINT_TABLES, read_curves
from data_tools.io.provenance import Provenance
from data_tools.io.segmentations import read_organ
from data_tools.io.tables import Row, read_table
from data_tools.markups import read_markups
from data_tools.settings import SweepGeometry
from data_tools.sweeps import Sweep, placed_sweep_of
from data_tools.ultrasound.contours import (
    FOUND,
    LANDMARKS,
    SPACE_COLUMNS,
    STATUSES,
    USABLE,
    slice_of_gland,
)

log = logging.getLogger(__name__)

_DETECTION_COLUMNS = ("image", "frame")
_ROOM_MM = 15


def read_boundary(
    path: Path, geometry: SweepGeometry, labels: Sequence[str] = (), sweep: Sweep | None = None
) -> tuple[Boundary, bool]:
    """The boundary, and whether a model of phantoms found it."""
    if is_mask(path):
        mask, marks = _read_mask(path, geometry, labels, sweep), Provenance.of(path)
        if mask.grid:
            return Boundary.from_mask(mask.volume(), path, marks.detected), marks.synthetic
        return _from_points(_outlines(path, mask), marks)
    if has_suffix(path, (".json",)) and (curves := read_curves(path))[0]:
        points = np.vstack([*curves[0], *(point for _, point in curves[1])])
        return _from_points(points, Provenance.of(path))
    if has_suffix(path, MARKUPS_SUFFIXES) or not (
        read_table(path, _DETECTION_COLUMNS, *POINT_TABLES)[0].has(*_DETECTION_COLUMNS)
    ):
        return _from_points(read_markups(path).points, Provenance.of(path))
    sweeps, synthetic = read_detections(path)
    if len(sweeps) > 1:
        raise InputError(f"{path}: holds points of several images. Give it one sweep.")
    return next(iter(sweeps.values())), synthetic


def is_mask(path: Path) -> bool:
    return path.is_dir() or is_sweep(path)


def _from_points(points: np.ndarray, marks: Provenance) -> tuple[Boundary, bool]:
    return Boundary.from_points(points, detected=marks.detected), marks.synthetic


def _read_mask(
    path: Path, geometry: SweepGeometry, labels: Sequence[str], sweep: Sweep | None
) -> Sweep:
    # A calibration is the sweep's alone.
    own = replace(geometry, image_to_probe=None) if sweep else geometry
    if (segment := read_organ(path, labels)) is not None:
        mask = _with_room(segment[0]())
        stored = Frames.of_volume(mask.array, mask.grid.affine)
    else:
        stored = read_frames(path, own, as_labels=True)
        stored = replace(stored, pixels=select(path, stored.pixels, labels, indexed=stored.indexed))
    if not stored.pixels.any():
        raise InputError(f"{path}: the mask is empty.")
    if sweep is None or (stored.poses is not None and stored.anatomical):
        sweep = placed_sweep_of(path, stored, own)
    elif stored.pixels.shape == sweep.frames.shape:
        sweep = replace(sweep, frames=stored.pixels)
    else:
        raise InputError(
            f"{path}: has shape {stored.pixels.shape}, but --sweep {sweep.frames.shape}. A mask "
            "with no position of its own is needed for every frame, even an empty one."
        )
    return sweep


def _with_room(mask: Volume) -> Volume:
    """Slicer and dcmqi crop a segmentation to its extent, and what moves onto it needs more."""
    faces = [mask.array.take([0, -1], axis).swapaxes(0, axis) for axis in range(3)]
    cropped = any(first.any() and last.any() for first, last in faces)
    return mask.padded(int(np.ceil(_ROOM_MM / mask.grid.spacing.min()))) if cropped else mask


def _outlines(path: Path, sweep: Sweep) -> np.ndarray:
    """The frames of a fan have no common grid. An outline that meets a frame's edge stays open."""
    outlines = [
        sweep.to_mm(outline[:, ::-1], frame)
        for frame, mask in enumerate(sweep.frames)
        if mask.any()
        for outline in find_contours(slice_of_gland(mask), 0.5)
    ]
    points = np.concatenate(outlines)
    if lost := sum(np.isnan(one).any() for one in outlines):
        log.warning("%s: left out %d outlines in frames whose tracking was lost.", path, lost)
    points = points[np.isfinite(points).all(axis=1)]
    return points[:: 1 + len(points) // MOST_POINTS]


def read_detections(path: Path) -> tuple[dict[str, Boundary], bool]:
    """`detect_landmarks`' points for each image, and whether its model learnt from phantoms."""
    rows, problems = read_table(path, _DETECTION_COLUMNS), Problems()
    found: dict[str, list[list[float]]] = {_sweep_of(row): [] for row in rows}
    columns = [*SPACE_COLUMNS, *(f"confidence{n}" for n in range(1, LANDMARKS + 1))]
    for row in rows:
        status = row.text("status").lower() or FOUND
        if status in USABLE and not any(row.text(column) for column in SPACE_COLUMNS):
            raise InputError(
                f"{path}: has pixels but no positions in mm. Run detect_landmarks on a sweep "
                "that has a position in space, or with --frame_step_mm and --patient_right_on, "
                "--frame_step_deg, or for a tracked one --device_axes."
            )
        with problems.gather(f"{row.place}: "):
            if status not in STATUSES:
                raise InputError(f"status is {status[:40]!r}, not {' or '.join(STATUSES)}.")
            if status in USABLE:
                found[_sweep_of(row)].append([row.number(column) for column in columns])
    problems.raise_if_any()
    sweeps = {}
    for image, numbers in found.items():
        points, confidence = np.hsplit(np.reshape(numbers, (-1, len(columns))), [3 * LANDMARKS])
        sweeps[image] = Boundary.from_points(points.reshape(-1, 3), confidence.ravel(), True)
    return sweeps, any(row.text("synthetic").lower() not in ("", "false", "0") for row in rows)


def _sweep_of(row: Row) -> str:
    return row.text("sweep") or row.text("image")
