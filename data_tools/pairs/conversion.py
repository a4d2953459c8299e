"""Stacked labels in; rightly placed images, masks and landmarks out, with their tables."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from data_tools.errors import InputError, Problems
from data_tools.geometry import Volume
from data_tools.io.files import safe_name
from data_tools.io.labels import lesions_of
from data_tools.io.outputs import atomic_folder, check_apart
from data_tools.io.tables import read_table
from data_tools.markups import Markups, write_markups
from data_tools.pairs.layouts import LayoutSettings, StoredScan, find_pairs
from data_tools.pairs.table import check_patients, gland_fingerprint
from data_tools.reporting.figures import VIEWS, draw_outline, draw_slice, panels, save_figure
from data_tools.reporting.tables import write_csv
from data_tools.volumes import write_volume

log = logging.getLogger(__name__)

_SCANS = {"mr": "MR", "ultrasound": "Ultrasound"}


@dataclass(frozen=True, eq=False)
class _Scan:
    image: Volume
    gland: Volume
    landmarks: dict[str, np.ndarray]  # Centroids, by channel.


def convert_pairs(
    source: Path | str,
    output: Path | str,
    settings: LayoutSettings,
    patients: Path | str | None = None,
) -> list[dict[str, str]]:
    """Returns the rows of `pairs.csv`. Without `patients`, pairs with one MR gland are one's."""
    source, output = Path(source), Path(output)
    patients = Path(patients) if patients else None
    check_apart(output, source, patients)
    stored = find_pairs(source, settings.moving)
    named = _read_patients(patients, list(stored)) if patients else {}
    problems, rows, frames, glands, unpaired = Problems(), [], [], [], []
    owners: dict[str, str] = {}
    with atomic_folder(output, replaces="pairs") as partial:
        for index, (name, both) in enumerate(tqdm(stored.items(), "Converting", unit="pair")):
            with problems.gather():
                mr = _read_scan(both[0], settings.axes[0], settings.spacing_mm)
                ultrasound = _read_scan(both[1], settings.axes[-1], settings.spacing_mm)
                fingerprint = gland_fingerprint(mr.gland)
                patient = named.get(name) or owners.setdefault(fingerprint, name)
                glands.append((patient, fingerprint))
                labels = [label for label in mr.landmarks if label in ultrasound.landmarks]
                if not labels or len(labels) < max(len(mr.landmarks), len(ultrasound.landmarks)):
                    unpaired.append(name)
                folder, row = f"{index:04d}_{safe_name(name)}", {"pair": name, "patient": patient}
                for stem, scan in zip(_SCANS, (mr, ultrasound), strict=True):
                    row |= _write_scan(scan, labels, partial, folder, stem)
                _preview(partial / "preview" / f"{folder}.png", name, mr, ultrasound)
                frames.append(
                    {
                        "patient": patient,
                        "image": row["ultrasound"],
                        "mask": row["ultrasound_gland"],
                    }
                )
                if labels:
                    rows.append(row)
        problems.raise_if_any("Nothing was written.")
        check_patients(patients or source, glands)
        if not rows:
            raise InputError(f"{source}: no pair has a landmark channel filled in both scans.")
        if unpaired:
            log.warning(
                "Landmarks marked in one scan only are left out, and so is a pair with no others: "
                f"{', '.join(unpaired)}."
            )
        write_csv(partial / "pairs.csv", rows)
        write_csv(partial / "ultrasound.csv", frames)
    return rows


def _read_patients(path: Path, pairs: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for row in read_table(path, ["pair", "patient"]):
        pair = row.text("pair").removesuffix(".gz").removesuffix(".nii")
        if named.setdefault(pair, row.text("patient")) != row.text("patient"):
            raise InputError(f"{row.place}: gives {pair} a second patient.")
    if missing := [pair for pair in pairs if not named.get(pair)]:
        raise InputError(f"{path}: names no patient for {', '.join(missing)}.")
    return named


def _read_scan(stored: StoredScan, axes: str, spacing_mm: tuple[float, ...]) -> _Scan:
    image, *others = stored.image.read(axes, spacing_mm)
    channels = stored.labels.read(axes, spacing_mm)
    if others or not image.grid.matches(channels[0].grid):
        raise InputError(f"{stored.labels}: needs the shape and spacing of one image channel.")
    gland, *landmarks = (
        Volume(lesions_of(one.array, stored.labels) > 0, one.grid) for one in channels
    )
    if not gland.array.any() or any(one.array.sum() > gland.array.sum() for one in landmarks):
        raise InputError(f"{stored.labels}: its first channel must be the gland, and the largest.")
    centroids = {
        str(number): one.points_inside().mean(axis=0)
        for number, one in enumerate(landmarks, 1)
        if one.array.any()
    }
    return _Scan(image, gland, centroids)


def _write_scan(
    scan: _Scan, labels: list[str], root: Path, folder: str, stem: str
) -> dict[str, str]:
    """Returns the scan's cells of the table."""
    image, gland, landmarks = (
        f"{folder}/{stem}{end}" for end in (".nii.gz", "_gland.nii.gz", "_landmarks.mrk.json")
    )
    write_volume(root / image, scan.image)
    write_volume(root / gland, Volume(scan.gland.array.astype(np.uint8), scan.gland.grid))
    points = np.reshape([scan.landmarks[label] for label in labels], (-1, 3))
    write_markups(root / landmarks, Markups(labels, points), [""] * len(labels))
    return {stem: image, f"{stem}_gland": gland, f"{stem}_landmarks": landmarks}


def _preview(path: Path, name: str, *scans: _Scan) -> None:
    figure, grid = panels(len(scans), len(VIEWS), inches=2.4, fixed=True)
    for row, title, scan in zip(grid, _SCANS.values(), scans, strict=True):
        centre = scan.gland.points_inside().mean(axis=0)
        for axes, view in zip(row, VIEWS, strict=True):
            draw_slice(axes, scan.image, centre, view, 100)
            draw_outline(axes, scan.gland, centre, view, 100, "yellow")
            for label, point in scan.landmarks.items():
                place = VIEWS[view][0] @ (point - centre)
                axes.text(*place, label, color="cyan", ha="center", va="center")
            axes.text(0.02, 0.03, f"{title}, {view}", color="white", transform=axes.transAxes)
    figure.suptitle(f"{name}: the rectum belongs opposite A, and the bladder at S", fontsize=10)
    save_figure(figure, path)
