"""Target error of the fit under simulated deformation, beside rigid registration."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation
from tqdm import tqdm

from cganmotion.fitting import PatientMotion, PoorFit, fit, register
from cganmotion.model import TrainedModel
from cganmotion.surface import box_round, smooth_gland
from data_tools.annotations import SMALLEST_SLICE_MM2
from data_tools.contours import landmarks_of_mask
from data_tools.files import atomic_folder, write_json
from data_tools.geometry import Volume, origins
from data_tools.motion_records import MotionRecords
from data_tools.reports import markdown_table, write_csv
from data_tools.synthetic import NOTICE
from data_tools.volumes import read_mask_in, require_volume

# The landmark paper's mean annotation noise, as the SD of a 2D Gaussian.
NOISE_SD_MM = 1.7 / np.sqrt(np.pi / 2)
TURN_DEG, OUTLIER_MM, OUTLIER_SHARE = 5.0, 10.0, 0.1
_TARGETS = 200
_SLICE_GRID = np.array([0.7, 0.7, 1.0])


def boundary_points(mask: Volume, inside: np.ndarray, field: Volume) -> np.ndarray:
    """Six points in each 1 mm axial slice of the deformed mask, by the rule used for masks."""
    moved = inside + field.at(inside)
    coarse, fine = box_round(moved, 2.5), box_round(moved, _SLICE_GRID)
    before = Volume(origins(field, coarse.points(), tolerance_mm=0.01), coarse).at(fine.points())
    slices = np.moveaxis(mask.at(before, outside=0.0) > 0.5, 2, 0)
    indices = [
        np.column_stack([landmarks_of_mask(one.T), np.full(6, k)])
        for k, one in enumerate(slices)
        if one.sum() * _SLICE_GRID[:2].prod() >= SMALLEST_SLICE_MM2
    ]
    return fine.to_mm(np.concatenate(indices))


def evaluate_fit(
    model: TrainedModel,
    records: MotionRecords,
    patients: Sequence[str],
    glands: Path,
    *,
    simulations: int,
    seed: int,
) -> list[dict[str, Any]]:
    """A row for each simulation and method."""
    rows = []
    for patient in tqdm(patients, "Fitting", unit="patient"):
        path = require_volume(glands / patient, "gland")
        image, grid = records.image(patient), records.field_grid(patient)
        mask = read_mask_in(path, image, least=0.8)
        gland, inside = smooth_gland(mask), mask.grid.to_mm(np.argwhere(mask.array))
        motion = PatientMotion.from_model(model, image, gland, seed)
        still = np.zeros((*grid.shape, 3))
        rigid = PatientMotion.from_basis(gland, grid, still, still[None][:0])
        rng = np.random.default_rng([seed, records.patients.index(patient)])
        for index in rng.permutation(records.count(patient))[:simulations]:
            field = Volume(records.fields(patient, [index])[0], grid)
            targets = rng.choice(inside, _TARGETS)
            points = boundary_points(mask, inside[::7], field)
            points[:, :2] += rng.normal(0, NOISE_SD_MM, (len(points), 2))
            turn = Rotation.from_euler("xyz", rng.uniform(-TURN_DEG, TURN_DEG, 3), degrees=True)
            shift = rng.uniform(-100, 100, 3)
            truth = turn.apply(targets + field.at(targets)) + shift
            for suffix, seen in (("", points), (", with outliers", _with_outliers(points, rng))):
                for name, prior in (("Motion model", motion), ("Rigid", rigid)):
                    trial = _trial(prior, turn.apply(seen) + shift, targets, truth)
                    rows.append(
                        {"method": name + suffix, "patient": patient, "simulation": index} | trial
                    )
    return rows


def write_fit_report(rows: Sequence[dict[str, Any]], output: Path, synthetic: bool) -> str:
    summary: dict[str, dict[str, float]] = {}
    for method in sorted({row["method"] for row in rows}):
        own = [row for row in rows if row["method"] == method]
        accepted = [row for row in own if not row["refused"]]
        summary[method] = {"fits": len(own), "refused": len(own) - len(accepted)}
        if accepted:
            errors = [row["error_mm"] for row in accepted]
            summary[method] |= {
                "median_mm": float(np.median(errors)),
                "p95_mm": float(np.percentile(errors, 95)),
                "seconds": float(np.median([row["seconds"] for row in accepted])),
            }
        if accepted and "held" in accepted[0]:
            summary[method]["held"] = float(np.mean([row["held"] for row in accepted]))
            summary[method]["radius_mm"] = float(np.median([row["radius_mm"] for row in accepted]))
    columns = {
        "median_mm": ("Median error (mm)", ".2f"),
        "p95_mm": ("95th percentile", ".2f"),
        "radius_mm": ("90% radius", ".2f"),
        "held": ("Truth inside it", ".1%"),
        "refused": ("Refused", "d"),
        "seconds": ("Seconds", ".3f"),
    }
    table = markdown_table(
        ["Method", *(title for title, _ in columns.values())],
        [
            [method, *(format(one[k], f) if k in one else "-" for k, (_, f) in columns.items())]
            for method, one in summary.items()
        ],
    )
    patients = len({row["patient"] for row in rows})
    text = (
        f"Simulated deformation, not clinical accuracy: {len(rows) // len(summary)} fits on "
        f"{patients} held-out patients.\n\n{table}" + f"\n\n{NOTICE}" * synthetic
    )
    with atomic_folder(output, replaces="fit evaluation") as partial:
        write_csv(partial / "fits.csv", rows)
        write_json(partial / "metrics.json", {"synthetic": synthetic, "methods": summary})
        (partial / "table.md").write_text(text + "\n", encoding="utf-8")
    return text


def _with_outliers(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    chosen = rng.permutation(len(points))[: round(OUTLIER_SHARE * len(points))]
    angles, spoilt = rng.uniform(0, 2 * np.pi, len(chosen)), points.copy()
    spoilt[chosen, :2] += OUTLIER_MM * np.column_stack([np.cos(angles), np.sin(angles)])
    return spoilt


def _trial(
    motion: PatientMotion, points: np.ndarray, targets: np.ndarray, truth: np.ndarray
) -> dict[str, Any]:
    """The error is the mean over the targets. Rigid registration is never refused."""
    deformable, start = bool(motion.modes_on_surface.size), time.perf_counter()
    try:
        result = (
            fit(motion, points) if deformable else register(motion, points, np.ones(len(points)))
        )
    except PoorFit:
        return {"refused": True}
    seconds = time.perf_counter() - start
    errors = np.linalg.norm(result.move(targets) - truth, axis=1)
    row = {"refused": False, "error_mm": float(errors.mean()), "seconds": seconds}
    if deformable:
        radii = result.radii_mm(targets)
        row |= {"radius_mm": float(radii.mean()), "held": float((errors <= radii).mean())}
    return row
