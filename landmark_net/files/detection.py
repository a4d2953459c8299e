"""Runs the detector over users' files, and writes what it finds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from data_tools.errors import InputError, Problems
from data_tools.geometry import Volume
from data_tools.io.files import atomic_folder, check_apart, no_folder, output_file, safe_name
from data_tools.io.synthetic import NOTICE, mark_synthetic
from data_tools.io.tables import column_key, read_table
from data_tools.markups import Markups, write_markups
from data_tools.reporting.overlays import save_preview
from data_tools.reporting.tables import write_csv
from data_tools.sweeps import Sweep
from data_tools.ultrasound.contours import (
    FOUND,
    LANDMARKS,
    POINT_COLUMNS,
    SPACE_COLUMNS,
    UNTRACKED,
    closed_spline,
    fill,
)
from data_tools.volumes import write_volume
from landmark_net.files.inputs import list_inputs
from landmark_net.inference import Detection, LandmarkDetector
from landmark_net.settings import DetectSettings

_KIND = "detections"
_CONFIDENCES = [f"confidence{number}" for number in range(1, LANDMARKS + 1)]
_ALWAYS = ["image", "frame", *POINT_COLUMNS, *_CONFIDENCES, "status", "synthetic"]


def detect_all(
    detector: LandmarkDetector, source: Path | str, output: Path | str, settings: DetectSettings
) -> list[dict[str, Any]]:
    """Writes the CSV and returns its rows. Other files go in a folder named after it."""
    source, output = Path(source), Path(output)
    if output.suffix.lower() != ".csv":
        raise InputError(f"{output}: --output must be a .csv file.")
    extras, inputs = output.with_name(f"{output.stem}_files"), list_inputs(source, settings)
    for written in (output, extras):
        check_apart(written, source, *(one.path for one in inputs if one.row))
    wanted = settings.markups or settings.masks or settings.overlays
    problems, rows = Problems(), []
    places: dict[tuple[str, int], str] = {}
    with (
        output_file(output, _holds_detections),
        atomic_folder(extras, _KIND) if wanted else no_folder(extras, _KIND) as folder,
    ):
        for index, one in enumerate(tqdm(inputs, "Detecting", unit="image")):
            with problems.gather(f"{one.row.place}: " if one.row else ""):
                part = one.read(settings)
                other = places.setdefault((part.whole, part.first), one.name)
                if part.whole and settings.placing_flags and other != one.name:
                    raise InputError(
                        f"has the frame of {other}. Name each sweep in a column `sweep`."
                    )
                found = {frame: _detect(detector, part.sweep, frame) for frame in part.frames}
                rows += [
                    {"image": one.name, "frame": part.first + frame}
                    | _cells(part.sweep, frame, detection)
                    | {"synthetic": detector.run.synthetic}
                    | ({"sweep": part.whole} if part.whole else {})
                    for frame, detection in found.items()
                ]
                if folder:
                    stem = folder / f"{index:04d}_{safe_name(one.name)}"
                    _write_extras(detector, part.sweep, found, stem, settings)
        problems.raise_if_any("Nothing was written.")
        if folder and detector.run.synthetic:
            mark_synthetic(folder)
        write_csv(output, rows)
    return rows


def _holds_detections(path: Path) -> bool:
    """With a column added, such as `patient`, the table has become the user's own."""
    columns = read_table(path, _ALWAYS)[0].cells
    return set(columns) <= set(map(column_key, [*_ALWAYS, *SPACE_COLUMNS, "sweep"]))


def _detect(detector: LandmarkDetector, sweep: Sweep, frame: int) -> Detection:
    detection = detector.detect(sweep, frame)
    if sweep.poses is not None and np.isnan(sweep.poses[frame]).any():
        return replace(detection, status=UNTRACKED, confidence=np.zeros(LANDMARKS))
    return detection


def _cells(sweep: Sweep, frame: int, detection: Detection) -> dict[str, Any]:
    cells: dict[str, Any] = dict(zip(POINT_COLUMNS, detection.points.flat, strict=True))
    cells.update(zip(_CONFIDENCES, detection.confidence, strict=True), status=detection.status)
    if sweep.is_placed:
        in_mm = sweep.to_mm(detection.points, frame) * (1 if detection.status == FOUND else np.nan)
        cells.update(zip(SPACE_COLUMNS, in_mm.flat, strict=True))
    return cells


def _write_extras(
    detector: LandmarkDetector,
    sweep: Sweep,
    detections: dict[int, Detection],
    stem: Path,
    settings: DetectSettings,
) -> None:
    found = {frame: one for frame, one in detections.items() if one.status == FOUND}
    if settings.markups:
        if not sweep.is_placed:
            raise InputError("--markups needs a position in space. See --help for the flags.")
        labels = [f"frame{frame}-{n}" for frame in found for n in range(1, LANDMARKS + 1)]
        points = np.reshape(
            [sweep.to_mm(one.points, frame) for frame, one in found.items()], (-1, 3)
        )
        notes = [NOTICE if detector.run.synthetic else ""] * len(labels)
        write_markups(Path(f"{stem}.mrk.json"), Markups(labels, points), notes)
    if settings.masks:
        masks = np.zeros(sweep.frames.shape, np.uint8)
        for frame, one in found.items():
            masks[frame] = fill(
                closed_spline(one.points * sweep.spacing) / sweep.spacing, masks.shape[1:]
            )
        if sweep.grid:
            write_volume(Path(f"{stem}_mask.nii.gz"), Volume(masks.T, sweep.grid))
        for frame in () if sweep.grid else detections:
            Image.fromarray(255 * masks[frame]).save(f"{stem}_mask{frame:04d}.png")
    for frame, one in detections.items() if settings.overlays else ():
        shown = detector.canvas.from_pixels(sweep, one.points) if frame in found else None
        note = one.status + (", model trained on synthetic data" if detector.run.synthetic else "")
        save_preview(
            Path(f"{stem}_{frame:04d}.png"), detector.canvas.draw(sweep, frame), shown, note
        )
