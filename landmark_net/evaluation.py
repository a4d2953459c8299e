"""Table 1 for one or several runs on the same held-out frames."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from data_tools.errors import InputError
from data_tools.identity import Seen
from data_tools.io.files import atomic_folder, write_json
from data_tools.io.synthetic import NOTICE
from data_tools.reporting.figures import save_figure
from data_tools.reporting.tables import markdown_table, write_csv
from data_tools.ultrasound.contours import LANDMARKS
from data_tools.ultrasound.records import Frame, UltrasoundRecords
from landmark_net import metrics
from landmark_net.figures import Overlay, overlay_figure
from landmark_net.inference import LandmarkDetector
from landmark_net.settings import VARIANTS

log = logging.getLogger(__name__)

_OVERLAYS = 12


@dataclass(frozen=True, eq=False)
class Column:
    predicted: np.ndarray  # (frames, 6, 2) in canvas pixels
    errors: np.ndarray  # (frames, 6) in mm
    dice: np.ndarray
    contour_mm: np.ndarray

    @classmethod
    def of(cls, predicted: np.ndarray, frames: Sequence[Frame], spacing_mm: float) -> "Column":
        pairs = spacing_mm * np.stack([predicted, [frame.points for frame in frames]], axis=1)
        return cls(
            predicted,
            np.linalg.norm(pairs[:, 0] - pairs[:, 1], axis=-1),
            np.array([metrics.dice(*pair) for pair in pairs]),
            np.array([metrics.contour_distance(*pair) for pair in pairs]),
        )

    def summary(self) -> dict[str, Any]:
        return {
            **metrics.summarise_errors(self.errors),
            "dice": float(self.dice.mean()),
            "dice_sd": float(self.dice.std()),
            "contour_p95_mm": float(self.contour_mm.mean()),
        }


def held_out(
    detectors: Sequence[LandmarkDetector], records: UltrasoundRecords, part: str = "test"
) -> list[Frame]:
    """The first run's `part`; or, of other records, every patient that it has not seen."""
    first = detectors[0].run
    if part == "test":
        seen = first.seen
        patients = [patient for patient in records.patients if not seen.has_name(patient)]
    else:
        patients = [patient for patient in first.split[part] if patient in records.patients]
    copies = set()
    for run in (detector.run for detector in detectors):
        run.require_canvas(records)
        seen = run.seen if part == "test" else Seen(tuple(run.split["train"]))
        if overlap := sorted(filter(seen.has_name, patients)):
            raise InputError(
                f"{run.folder}: has seen {overlap[0]}, whom {first.folder} holds out. "
                "Runs in one table must share a split."
            )
        copies |= {
            frame.patient
            for frame in records.frames(patients)
            if seen.has_image(frame.pixel_hash, records.pixels(frame))
        }
    if copies:
        log.warning(
            "Left out %s, who have copies of frames seen in training.", ", ".join(sorted(copies))
        )
    frames = records.frames(patient for patient in patients if patient not in copies)
    if not frames:
        raise InputError(f"{records.folder}: has no frames that {first.folder} has not seen.")
    return frames


def evaluate(
    detectors: Sequence[LandmarkDetector],
    records: UltrasoundRecords,
    frames: Sequence[Frame],
    output: Path | str,
) -> str:
    """Writes the report and returns its table."""
    spacing, named = records.canvas.spacing_mm, _by_label(detectors)
    synthetic = any(detector.run.synthetic for detector in detectors)
    with atomic_folder(Path(output), replaces="landmark evaluation") as partial:
        mean_shape = np.tile(detectors[0].run.mean_shape, (len(frames), 1, 1))
        columns = {"Mean shape": Column.of(mean_shape, frames, spacing)}
        for label, detector in named.items():
            each = (detector.maps(records.pixels(frame)) for frame in tqdm(frames, label))
            predicted = np.array([detector.peaks(maps)[0] for maps in each])
            columns[label] = Column.of(predicted, frames, spacing)
        summaries = {label: column.summary() for label, column in columns.items()}
        if len(noise := metrics.annotation_noise(frames, spacing)):
            summaries = {"Noise": metrics.summarise_errors(noise), **summaries}
        patients = sorted({frame.patient for frame in frames})
        content = {"synthetic": synthetic, "frames": len(frames), "patients": patients}
        write_json(partial / "metrics.json", {**content, "models": summaries})
        write_csv(partial / "frames.csv", _rows(columns, frames, synthetic))
        overlays = _worst_first(named, columns, records, frames)
        figure = overlay_figure(
            overlays, len(named) if len(named) > 1 else 4, NOTICE if synthetic else ""
        )
        save_figure(figure, partial / "overlays.png")
        text = f"Errors in mm on {len(frames)} frames of {len(patients)} held-out patients.\n\n"
        text += _table(summaries) + (f"\n\n{NOTICE}" if synthetic else "")
        (partial / "table.md").write_text(text + "\n", encoding="utf-8")
    return text


def _by_label(detectors: Sequence[LandmarkDetector]) -> dict[str, LandmarkDetector]:
    labels = [VARIANTS[detector.run.settings.variant] for detector in detectors]
    if len(set(labels)) < len(labels):
        labels = [f"{i}: {one.run.folder.resolve().name}" for i, one in enumerate(detectors, 1)]
    return dict(zip(labels, detectors, strict=True))


def _rows(columns: dict[str, Column], frames: Sequence[Frame], synthetic: bool) -> list[dict]:
    return [
        {"model": label, "patient": frame.patient, "image": frame.image, "frame": frame.frame}
        | {f"error{number}_mm": error for number, error in enumerate(column.errors[index], 1)}
        | {"mean_error_mm": column.errors[index].mean(), "dice": column.dice[index]}
        | {"contour_p95_mm": column.contour_mm[index], "synthetic": synthetic}
        for label, column in columns.items()
        for index, frame in enumerate(frames)
    ]


def _worst_first(
    named: dict[str, LandmarkDetector],
    columns: dict[str, Column],
    records: UltrasoundRecords,
    frames: Sequence[Frame],
) -> list[Overlay]:
    worst = np.max([columns[label].errors.mean(axis=1) for label in named], axis=0)
    overlays = []
    for index in np.argsort(-worst)[: max(3, _OVERLAYS // len(named))]:
        frame, pixels = frames[index], records.pixels(frames[index])
        for label, detector in named.items():
            column = columns[label]
            title = (
                f"{label}: {frame.patient}, frame {frame.frame}\n"
                f"{column.errors[index].mean():.1f} mm, Dice {column.dice[index]:.3f}"
            )
            maps = detector.maps(pixels)
            overlays.append(Overlay(title, pixels, frame.points, column.predicted[index], maps))
    return overlays


def _table(summaries: dict[str, dict[str, Any]]) -> str:
    def row(name: str, template: str, landmark: int | None = None, needs: str = "mean_mm") -> list:
        cells = [name]
        for one in summaries.values():
            if landmark is not None:
                one = {key: values[landmark] for key, values in one["landmarks"].items()}
            cells.append(template.format(**one) if needs in one else "-")
        return cells

    mean, p80 = "{mean_mm:.2f} ± {sd_mm:.2f}", "{p80_mm:.2f}"
    rows = [
        *(row(f"Landmark {i + 1}, mean ± SD", mean, i) for i in range(LANDMARKS)),
        row("Overall, mean ± SD", mean),
        *(row(f"Landmark {i + 1}, 80th percentile", p80, i) for i in range(LANDMARKS)),
        row("Overall, 80th percentile", p80),
        row("Dice ± SD", "{dice:.3f} ± {dice_sd:.3f}", needs="dice"),
        row("Contour distance, 95th percentile", "{contour_p95_mm:.2f}", needs="dice"),
        row("Within 2 mm", "{within_2_mm:.1%}"),
        row("Within 4 mm", "{within_4_mm:.1%}"),
    ]
    return markdown_table(["Metric", *summaries], rows)
