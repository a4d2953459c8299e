"""Lists of labelled points, as 3D Slicer keeps them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_tools.errors import InputError
from data_tools.geometry import LPS_SIGNS
from data_tools.io.files import write_json
from data_tools.io.point_lists import read_points

_SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/"
    "Resources/Schema/markups-schema-v1.0.3.json#"
)


@dataclass(frozen=True)
class Markups:
    labels: list[str]
    points: np.ndarray  # (points, 3) in RAS mm


def read_markups(path: Path | str) -> Markups:
    """The placed points, read in the frame that the file declares."""
    placed = read_points(Path(path))
    if not placed:
        raise InputError(f"{path}: holds no placed points.")
    markups = Markups([label for label, _ in placed], np.array([point for _, point in placed]))
    if not np.isfinite(markups.points).all():
        raise InputError(f"{path}: a position is NaN or infinite.")
    return markups


def write_markups(path: Path | str, markups: Markups, descriptions: Sequence[str]) -> None:
    path = Path(path)
    points = [
        {"label": label, "description": description, "position": (point * LPS_SIGNS).tolist()}
        for label, point, description in zip(
            markups.labels, markups.points, descriptions, strict=True
        )
    ]
    listed = {"type": "Fiducial", "coordinateSystem": "LPS", "coordinateUnits": "mm"}
    write_json(path, {"@schema": _SCHEMA, "markups": [{**listed, "controlPoints": points}]})
