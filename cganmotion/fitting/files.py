"""`fit_motion`: from the user's files to a folder of results."""

import importlib
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from cganmotion.fitting.agreement import Agreement
from cganmotion.fitting.calibration import Calibration
from cganmotion.fitting.checks import NOT_CHECKED, PoorFit
from cganmotion.fitting.inputs import is_mask, read_boundary
from cganmotion.fitting.prior import PatientMotion
from cganmotion.fitting.result import Fit, fit
from cganmotion.fitting.transform import FARTHEST_TARGET_MM
from cganmotion.model import TrainedModel
from cganmotion.settings import FitSettings
from cganmotion.surface import box_round, smooth_gland
from data_tools.errors import InputError, Problems
from data_tools.geometry import Grid, Volume
from data_tools.io.files import (
    atomic_folder,
    check_apart,
    output_kind,
    require_room,
    safe_name,
    write_json,
)
from data_tools.io.labels import Region, read_targets
from data_tools.io.synthetic import NOTICE
from data_tools.markups import RAS_COLUMNS, Markups, write_markups
from data_tools.reporting.tables import markdown_table, write_csv
from data_tools.sweeps import read_stack
from data_tools.volumes import read_mask, read_mask_in, read_volume, resample_by, write_volume

MOST_TARGETS = 10_000
_KIND = "fit"
MOVED = "In ultrasound space"
SLICER = (
    "In Slicer, apply ultrasound_to_mr.h5 to the MR to move it onto the ultrasound: Slicer reads "
    "a transform file in the resampling direction."
)


@dataclass(frozen=True, eq=False)
class _Scans:
    mr: Volume | None
    gland: Volume
    regions: list[Region]
    sweep: Volume | None


def fit_motion(model: TrainedModel | None, settings: FitSettings) -> str:
    """Carries the targets into ultrasound space, writes everything and returns a summary."""
    with ThreadPoolExecutor(2) as pool:
        # Matplotlib takes as long to import as the fit takes, so it loads meanwhile.
        pool.submit(importlib.import_module, "matplotlib.figure")
        return _fit_and_write(model, settings, pool)


def _fit_and_write(model: TrainedModel | None, settings: FitSettings, pool: Executor) -> str:
    inputs = {name: value for name, value in asdict(settings).items() if isinstance(value, Path)}
    del inputs["output"]
    inputs |= {"ckpt": model.run.folder} if model else {}
    check_apart(settings.output, *inputs.values())
    for path in filter(_is_moved, inputs.values()):
        raise InputError(f"{path}: is an earlier fit's output. Give the files that it came from.")
    calibration = Calibration.read(settings.calibration) if settings.calibration else Calibration()
    mr = read_volume(settings.image) if settings.image else None
    labels = settings.labels
    gland = read_mask_in(settings.gland, mr, labels) if mr else read_mask(settings.gland, labels)
    preparing = pool.submit(_motion, model, mr, gland, settings)
    targets, regions = read_targets(settings.targets)
    frames = read_stack(settings.sweep, settings) if settings.sweep else None
    boundary, synthetic = read_boundary(
        settings.points, settings, settings.ultrasound_labels or labels, frames
    )
    synthetic |= bool(model and model.run.synthetic)
    sweep = frames.volume() if frames else None
    if (
        sweep
        and len(boundary.uncut_points)
        and sweep.grid.contains(boundary.uncut_points).mean() < 0.8
    ):
        raise InputError(f"{settings.points}: does not lie in {settings.sweep}.")
    if not (sweep or is_mask(settings.points)) and settings.placing_flags:
        raise InputError(
            f"{settings.points}: is in mm already, so {settings.placing_flags[0]} "
            "cannot change it. Give it to detect_landmarks, and here only with --sweep."
        )
    motion = preparing.result()
    _check_targets(settings.targets, targets, motion)
    try:
        result = fit(motion, boundary, calibration=calibration)
    except PoorFit as refusal:
        raise PoorFit(f"{settings.points}: {refusal}") from None

    moved = Markups(targets.labels, result.move(targets.points))
    radii, agreement = (
        result.radii_mm(targets.points),
        Agreement.of(result.transform, motion, boundary),
    )
    rows = [
        {"label": label, **dict(zip(RAS_COLUMNS, point, strict=True)), "radius90_mm": radius}
        for label, point, radius in zip(moved.labels, moved.points, radii, strict=True)
    ]
    notice = NOTICE if synthetic else ""
    # A pool of its own, so that no writer outlives the partial folder.
    with atomic_folder(settings.output, replaces=_KIND) as partial, ThreadPoolExecutor(2) as disk:
        write_csv(partial / "targets.csv", [{**row, "synthetic": synthetic} for row in rows])
        notes = [f"{MOVED}, 90% within {radius:.1f} mm. {notice}".strip() for radius in radii]
        write_markups(partial / "targets.mrk.json", moved, notes)
        moved_mr, writing = _write_images(result, _Scans(mr, gland, regions, sweep), partial, disk)
        from cganmotion.fitting.figures import overlay_figure
        from data_tools.reporting.figures import save_figure

        figure = overlay_figure(result, moved, radii, moved_mr, sweep)
        figure.suptitle(notice, fontsize=9)
        save_figure(figure, partial / "overlay.png")
        for one in writing:
            one.result()
        described = asdict(settings) | {name: str(path.resolve()) for name, path in inputs.items()}
        del described["output"]
        content = {"synthetic": synthetic, "inputs": described, "targets": rows}
        write_json(partial / "fit.json", content | asdict(agreement) | _describe(result))
    return "\n".join(
        [_summary(rows, agreement), calibration.basis_of_radius, NOT_CHECKED, notice]
    ).strip()


def _motion(
    model: TrainedModel | None, mr: Volume | None, gland: Volume, settings: FitSettings
) -> PatientMotion:
    gland = smooth_gland(gland, settings.gland)
    if model is None:
        if settings.centre_mm:
            raise InputError("--centre_mm: places a motion model's cube, so it needs --ckpt.")
        return PatientMotion.from_gland(gland)
    if mr is None:
        raise InputError("--ckpt: a motion model needs the MR. Pass --image, or leave --ckpt out.")
    return PatientMotion.from_scan(model, mr, gland, settings.centre_mm, settings.seed)


def _check_targets(path: Path, targets: Markups, motion: PatientMotion) -> None:
    if len(targets.labels) > MOST_TARGETS:
        raise InputError(f"{path}: has over {MOST_TARGETS:,} targets.")
    away = KDTree(motion.surface.vertices).query(targets.points)[0]
    away[motion.gland.at(targets.points, outside=0.0) > 0.5] = 0
    problems = Problems()
    for label, point, distance in zip(targets.labels, targets.points, away, strict=True):
        if distance > FARTHEST_TARGET_MM:
            problems.messages.append(
                f"{path}: target {label!r} is {distance:.0f} mm outside the gland, where the fit "
                "says little. Check that it was marked on this MR, and whether in RAS or LPS."
            )
        elif motion.fields and not motion.fields.grid.contains(point):
            problems.messages.append(
                f"{path}: target {label!r} lies outside the model's cube. Move it with --centre_mm."
            )
    problems.raise_if_any()


def _is_moved(path: Path) -> bool:
    """A list of moved targets says so itself, and so is known even after it has been copied."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(2**12)
    return output_kind(path) == _KIND or MOVED.encode() in start or b"radius90_mm" in start


def _write_images(
    result: Fit, scans: _Scans, folder: Path, pool: Executor
) -> tuple[Volume | None, list[Future]]:
    """Writes the transforms, and returns the moved MR while `pool` writes what they carry over."""
    there, back = result.transform.to_itk()
    require_room(folder, 8 * (there.GetNumberOfParameters() + back.GetNumberOfParameters()))
    sitk.WriteTransform(there, str(folder / "mr_to_ultrasound.h5"))
    sitk.WriteTransform(back, str(folder / "ultrasound_to_mr.h5"))
    reference = scans.sweep or result.boundary.mask
    grid = (
        reference.grid if reference else box_round(result.move(result.motion.surface.vertices), 1)
    )
    masks = {"gland": scans.gland} | {f"target_{safe_name(r.label)}": r.mask for r in scans.regions}

    def write_masks() -> None:
        for name, mask in masks.items():
            path = folder / f"{name}_in_ultrasound.nii.gz"
            write_volume(path, _moved_mask(mask, result, back, grid))

    moved_mr = resample_by(scans.mr, back, grid) if scans.mr else None
    writing = [pool.submit(write_masks)]
    if moved_mr:
        writing.append(pool.submit(write_volume, folder / "mr_in_ultrasound.nii.gz", moved_mr))
    return moved_mr, writing


def _moved_mask(mask: Volume, result: Fit, back: sitk.Transform, grid: Grid) -> Volume:
    """Resamples only the box that the mask lands in."""
    array = np.zeros(grid.shape, np.uint8)
    inside = mask.points_inside()
    landed = grid.to_index(result.move(inside[:: 1 + len(inside) // 5000]))
    margin = (4 + 2 * mask.grid.spacing.max()) / grid.spacing
    ends = np.clip([landed.min(axis=0) - margin, landed.max(axis=0) + margin + 1], 0, grid.shape)
    box = tuple(map(slice, *ends.astype(int)))
    if array[box].size:
        array[box] = resample_by(mask.padded(1), back, grid.cropped(box)).array > 0.5
    return Volume(array, grid)


def _describe(result: Fit) -> dict[str, Any]:
    solution, calibration = result.solution, result.calibration
    return {
        "pose": {
            "frame": "RAS",
            "rotation_deg": Rotation.from_matrix(solution.rotation).as_rotvec(True).tolist(),
            "mr_centre_mm": result.motion.centre.tolist(),
            "ultrasound_centre_mm": result.move(result.motion.centre[None])[0].tolist(),
            "affine": result.transform.affine.tolist(),
        },
        "slack": solution.slack,
        "notes": [calibration.basis_of_radius, NOT_CHECKED, SLICER],
    }


def _summary(rows: list[dict[str, Any]], agreement: Agreement) -> str:
    cells = [[r["label"], *(f"{r[n]:.1f}" for n in [*RAS_COLUMNS, "radius90_mm"])] for r in rows]
    table = markdown_table(["Target", "R (mm)", "A (mm)", "S (mm)", "90% within (mm)"], cells)
    inwards, outwards = agreement.ultrasound_to_mr_mm, agreement.mr_to_ultrasound_mm
    dice = "" if agreement.dice is None else f"Dice {agreement.dice:.3f}. "
    return (
        f"{table}\n\n{dice}The boundary covers {agreement.coverage:.0%} of the gland.\n"
        f"From it to the moved gland: mean {inwards.mean:.1f} mm, largest {inwards.largest:.1f}. "
        f"The other way: mean {outwards.mean:.1f} mm, largest {outwards.largest:.1f}."
    )
