"""Runs the detector over users' files, and writes what it finds."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from data_tools.errors import InputError, Problems
from data_tools.geometry import Volume
from data_tools.io.files import atomic_folder, safe_name, visible
from data_tools.io.synthetic import NOTICE, mark_synthetic
from data_tools.io.tables import Row, read_table
from data_tools.markups import Markups, write_markups
from data_tools.reporting.overlays import save_preview
from data_tools.reporting.tables import write_csv
from data_tools.sweeps import Sweep, is_sweep, read_stack, read_sweep, row_spacing
from data_tools.ultrasound.annotations import named_frame
from data_tools.ultrasound.contours import (
    FOUND,
    LANDMARKS,
    POINT_COLUMNS,
    SPACE_COLUMNS,
    closed_spline,
    fill,
)
from data_tools.volumes import write_volume
from landmark_net.inference import Detection, LandmarkDetector
from landmark_net.settings import DetectSettings


@dataclass(frozen=True)
class _Input:
    name: str
    read: Callable[[], Sweep]
    row: Row | None = None


def detect_all(
    detector: LandmarkDetector, source: Path | str, output: Path | str, settings: DetectSettings
) -> list[dict[str, Any]]:
    """Writes the CSV and returns its rows. Other files go in a folder named after it."""
    source, output = Path(source), Path(output)
    if output.suffix.lower() != ".csv" or output.resolve() == source.resolve():
        raise InputError(f"{output}: --output must be a .csv file other than the input.")
    extras = output.with_name(f"{output.stem}_files")
    wanted = settings.markups or settings.masks or settings.overlays
    problems, rows = Problems(), []
    with atomic_folder(extras, "detections") if wanted else contextlib.nullcontext() as folder:
        for index, one in enumerate(tqdm(_inputs(source, settings), "Detecting", unit="image")):
            with problems.gather(f"{one.row.place}: " if one.row else ""):
                sweep = one.read()
                found = {frame: detector.detect(sweep, frame) for frame in _frames(one, sweep)}
                rows += [
                    {"image": one.name, **_cells(sweep, frame, detection)}
                    | {"synthetic": detector.run.synthetic}
                    for frame, detection in found.items()
                ]
                if folder:
                    stem = folder / f"{index:04d}_{safe_name(one.name)}"
                    _write_extras(detector, sweep, found, stem, settings)
        problems.raise_if_any("Nothing was written.")
        if folder and detector.run.synthetic:
            mark_synthetic(folder)
    write_csv(output, rows)
    return rows


def _inputs(source: Path, settings: DetectSettings) -> list[_Input]:
    stacked = settings.frame_step_mm is not None or settings.patient_right_on is not None

    def read(path: Path, spacing: tuple[float, ...] = settings.spacing_mm) -> Sweep:
        if not stacked:
            return read_sweep(path, spacing)
        return read_stack(path, replace(settings, spacing_mm=spacing))

    def read_row(row: Row) -> Sweep:
        return read(row.path("image"), row_spacing(row) or settings.spacing_mm)

    if source.suffix.lower() in (".csv", ".tsv", ".txt"):
        rows = read_table(source, ["image"])
        return [_Input(row.text("image"), partial(read_row, row), row) for row in rows]
    if not source.is_dir() or stacked:
        return [_Input(source.name, partial(read, source))]
    files = [path for path in visible(source, "**/*") if is_sweep(path)]
    if not files:
        raise InputError(f"{source}: holds no images.")
    return [_Input(path.relative_to(source).as_posix(), partial(read, path)) for path in files]


def _frames(one: _Input, sweep: Sweep) -> Sequence[int]:
    frame = named_frame(one.row, sweep) if one.row else None
    return range(len(sweep.frames)) if frame is None else [frame]


def _in_space(sweep: Sweep, frame: int, detection: Detection) -> np.ndarray:
    if sweep.grid is None or detection.status != FOUND:
        return np.full((LANDMARKS, 3), np.nan)
    return sweep.grid.to_mm(np.column_stack([detection.points, np.full(LANDMARKS, frame)]))


def _cells(sweep: Sweep, frame: int, detection: Detection) -> dict[str, Any]:
    cells: dict[str, Any] = {"frame": frame}
    cells.update(zip(POINT_COLUMNS, detection.points.flat, strict=True))
    cells.update({f"confidence{n}": value for n, value in enumerate(detection.confidence, 1)})
    cells["status"] = detection.status
    if sweep.grid:
        cells.update(zip(SPACE_COLUMNS, _in_space(sweep, frame, detection).flat, strict=True))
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
        if sweep.grid is None:
            raise InputError(
                "--markups needs a position in space. Pass --frame_step_mm and --patient_right_on."
            )
        labels = [f"frame{frame}-{n}" for frame in found for n in range(1, LANDMARKS + 1)]
        points = np.reshape([_in_space(sweep, *item) for item in found.items()], (-1, 3))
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
