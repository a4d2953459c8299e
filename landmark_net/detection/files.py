"""Runs the detector over users' files, and writes what it finds."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from data_tools.errors import InputError, Problems
from data_tools.io.files import safe_name
from data_tools.io.outputs import atomic_folder, check_apart, no_folder, output_file
from data_tools.io.provenance import mark_synthetic
from data_tools.reporting.tables import write_csv
from data_tools.sweeps import Sweep
from data_tools.ultrasound.contours import (
    INCOMPLETE,
    LANDMARKS,
    POINT_COLUMNS,
    SPACE_COLUMNS,
    USABLE,
)
from landmark_net.detection.detections import Detection
from landmark_net.detection.extras import Extras
from landmark_net.detection.inference import LandmarkDetector
from landmark_net.detection.inputs import Input, Part, list_inputs, sweeps_among
from landmark_net.settings import DetectSettings

log = logging.getLogger(__name__)

_KIND = "detections"
_CONFIDENCES = [f"confidence{number}" for number in range(1, LANDMARKS + 1)]


def detect_all(
    detector: LandmarkDetector, source: Path | str, output: Path | str, settings: DetectSettings
) -> list[dict[str, Any]]:
    """Writes the CSV and returns its rows. Other files go in a folder named after it."""
    source, output = Path(source), Path(output)
    if output.suffix.lower() != ".csv":
        raise InputError(f"{output}: --output must be a .csv file.")
    extras, inputs = output.with_name(f"{output.stem}_files"), list_inputs(source, settings)
    for written in (output, extras):
        check_apart(written, source, settings.reference, *(one.path for one in inputs if one.row))
    if settings.reference and len(inputs) > 1:
        raise InputError("--reference is the mask of one sweep, but --input names several files.")
    wanted = settings.markups or settings.masks or settings.overlays
    problems = Problems()
    by_input: dict[int, list[dict[str, Any]]] = {}
    with (
        output_file(output, _KIND) as table,
        atomic_folder(extras, _KIND) if wanted else no_folder(extras, _KIND) as folder,
    ):
        for parts in _sweeps(inputs, settings, problems):
            detections = _detect(detector, list(parts.values()), settings.frame_by_frame)
            for (index, part), found in zip(parts.items(), detections, strict=True):
                one = inputs[index]
                by_input[index] = [
                    {"image": one.name, "frame": part.first + frame}
                    | _cells(part.sweep, frame, detection)
                    | {"synthetic": detector.run.synthetic}
                    | ({"sweep": part.whole} if part.whole else {})
                    for frame, detection in found.items()
                ]
                stem = folder and folder / f"{index:04d}_{safe_name(one.name)}"
                with problems.gather(one.place):
                    Extras(detector, part.sweep, found, settings, one.path).write(stem)
        problems.raise_if_any("Nothing was written.")
        if folder and detector.run.synthetic:
            mark_synthetic(folder)
        rows = [row for index in sorted(by_input) for row in by_input[index]]
        write_csv(table, rows)
    if incomplete := sum(row["status"] == INCOMPLETE for row in rows):
        log.warning(
            "%d frames are `incomplete`: a landmark has no peak, or reaches the edge of the frame "
            "or of the %.0f mm that the detector sees. They have no positions in mm, and their "
            "masks are cut short or missing.",
            incomplete,
            detector.canvas.size * detector.canvas.spacing_mm,
        )
    return rows


def _sweeps(
    inputs: Sequence[Input], settings: DetectSettings, problems: Problems
) -> Iterator[dict[int, Part]]:
    """The parts of each sweep in order, by the numbers of their inputs."""
    spread: dict[str, dict[int, Part]] = {}
    places: dict[tuple[str, int], str] = {}
    for index, one in enumerate(tqdm(inputs, "Detecting", unit="image", disable=len(inputs) == 1)):
        part = None
        with problems.gather(one.place):
            part = one.read(settings)
            other = places.setdefault((part.whole, part.first), one.name)
            if part.whole and settings.placing_flags and other != one.name:
                raise InputError(f"has the frame of {other}. Name each sweep in a column `sweep`.")
        if part and part.whole:
            spread.setdefault(part.whole, {})[index] = part
        elif part:
            yield {index: part}
    for parts in spread.values():
        yield from sweeps_among(
            parts,
            bool(settings.placing_flags) or all(inputs[index].names_its_sweep for index in parts),
        )


def _detect(
    detector: LandmarkDetector, parts: Sequence[Part], frame_by_frame: bool
) -> list[dict[int, Detection]]:
    frames = [(part.sweep, frame) for part in parts for frame in part.frames]
    each = iter(detector.detect_frames(frames, frame_by_frame))
    return [{frame: next(each) for frame in part.frames} for part in parts]


def _cells(sweep: Sweep, frame: int, detection: Detection) -> dict[str, Any]:
    cells: dict[str, Any] = dict(zip(POINT_COLUMNS, detection.points.flat, strict=True))
    cells.update(zip(_CONFIDENCES, detection.confidence, strict=True), status=detection.status)
    if sweep.is_placed:
        in_mm = sweep.to_mm(detection.points, frame) * (1 if detection.status in USABLE else np.nan)
        cells.update(zip(SPACE_COLUMNS, in_mm.flat, strict=True))
    return cells
