"""Reads the boundary that `fit_motion` is given: a mask, detected points, or a point list."""

from pathlib import Path

import numpy as np

from cganmotion.fitting.boundary import Boundary
from data_tools.errors import InputError, Problems
from data_tools.io.tables import read_table
from data_tools.markups import MARKUPS_SUFFIXES, POINT_TABLES, read_markups
from data_tools.settings import SweepGeometry
from data_tools.sweeps import is_sweep, read_stack
from data_tools.ultrasound.contours import FOUND, LANDMARKS, SPACE_COLUMNS, STATUSES
from data_tools.volumes import as_mask, has_suffix

_DETECTION_COLUMNS = ("image", "frame")


def read_boundary(path: Path, geometry: SweepGeometry) -> tuple[Boundary, bool]:
    """The boundary, and whether a model of phantoms found it."""
    if path.is_dir() or is_sweep(path):
        return Boundary.from_mask(as_mask(path, read_stack(path, geometry).volume()), path), False
    if has_suffix(path, MARKUPS_SUFFIXES) or not (
        read_table(path, _DETECTION_COLUMNS, *POINT_TABLES)[0].has(*_DETECTION_COLUMNS)
    ):
        return Boundary.from_points(read_markups(path).points), False
    sweeps, synthetic = read_detections(path)
    if len(sweeps) > 1:
        raise InputError(f"{path}: holds points of several images. Give it one sweep.")
    return next(iter(sweeps.values())), synthetic


def read_detections(path: Path) -> tuple[dict[str, Boundary], bool]:
    """`detect_landmarks`' points for each image, and whether its model learnt from phantoms."""
    rows, problems = read_table(path, _DETECTION_COLUMNS), Problems()
    found: dict[str, list[list[float]]] = {row.text("image"): [] for row in rows}
    columns = [*SPACE_COLUMNS, *(f"confidence{n}" for n in range(1, LANDMARKS + 1))]
    for row in rows:
        status = row.text("status").lower() or FOUND
        if status == FOUND and not any(row.text(column) for column in SPACE_COLUMNS):
            raise InputError(
                f"{path}: has pixels but no positions in mm. Run detect_landmarks on a sweep "
                "that has a position in space, or with --frame_step_mm and --patient_right_on."
            )
        with problems.gather(f"{row.place}: "):
            if status not in STATUSES:
                raise InputError(f"status is {status[:40]!r}, not {' or '.join(STATUSES)}.")
            if status == FOUND:
                found[row.text("image")].append([row.number(column) for column in columns])
    problems.raise_if_any()
    sweeps = {}
    for image, numbers in found.items():
        points, confidence = np.hsplit(np.reshape(numbers, (-1, len(columns))), [3 * LANDMARKS])
        sweeps[image] = Boundary.from_points(points.reshape(-1, 3), confidence.ravel(), True)
    return sweeps, any(row.text("synthetic").lower() == "true" for row in rows)
