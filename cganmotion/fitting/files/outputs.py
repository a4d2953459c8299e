"""The folder that `fit_motion` writes."""

from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from cganmotion.fitting.agreement import Agreement
from cganmotion.fitting.checks import NOT_CHECKED
from cganmotion.fitting.result import Fit
from cganmotion.surface import box_round
from data_tools.geometry import Grid, Volume
from data_tools.io.files import require_room, safe_name, write_json
from data_tools.io.point_lists import RAS_COLUMNS
from data_tools.io.provenance import NOTICE, Provenance
from data_tools.markups import Markups, write_markups
from data_tools.reporting.tables import markdown_table, write_csv
from data_tools.targets import Region
from data_tools.volumes import resample_by, write_volume

MOVED = "In ultrasound space"
SLICER = (
    "In Slicer, apply ultrasound_to_mr.h5 to the MR to move it onto the ultrasound: Slicer reads "
    "a transform file in the resampling direction."
)


@dataclass(frozen=True, eq=False)
class Scans:
    mr: Volume | None
    gland: Volume
    targets: Markups
    regions: list[Region]
    sweep: Volume | None


def write_fit(
    folder: Path, result: Fit, scans: Scans, synthetic: bool, forced: str, inputs: dict[str, Any]
) -> str:
    """Returns a summary. `forced` is the refusal that the user overruled, if any."""
    moved = Markups(scans.targets.labels, result.move(scans.targets.points))
    radii = result.radii_mm(scans.targets.points)
    agreement = Agreement.of(result.transform, result.motion, result.boundary)
    rows = [
        {"label": label, **dict(zip(RAS_COLUMNS, point, strict=True)), "radius90_mm": radius}
        for label, point, radius in zip(moved.labels, moved.points, radii, strict=True)
    ]
    stamp = str(Provenance(moved=True, forced=bool(forced), synthetic=synthetic))
    warnings = ["FORCED: this fit was refused, and its radius does not hold."] * bool(forced)
    notice = " ".join(warnings + [NOTICE] * synthetic)
    marks = {"synthetic": synthetic} | ({"forced": True} if forced else {})
    write_csv(folder / "targets.csv", [row | marks for row in rows])
    notes = [f"{MOVED}, 90% within {radius:.1f} mm. {notice}".strip() for radius in radii]
    write_markups(folder / "targets.mrk.json", moved, notes)
    with ThreadPoolExecutor(2) as disk:
        moved_mr, writing = _write_images(result, scans, folder, stamp, disk)
        from cganmotion.fitting.files.figures import overlay_figure
        from data_tools.reporting.figures import save_figure

        figure = overlay_figure(result, moved, radii, moved_mr, scans.sweep)
        figure.suptitle(notice, fontsize=9, color="red" if forced else "black")
        save_figure(figure, folder / "overlay.png", note=stamp)
        for one in writing:
            one.result()
    content = marks | ({"refusal": forced} if forced else {}) | {"inputs": inputs, "targets": rows}
    write_json(folder / "fit.json", content | asdict(agreement) | _describe(result))
    lines = [_summary(rows, agreement), result.calibration.basis_of_radius, NOT_CHECKED]
    return "\n".join(filter(None, [*lines, notice, forced]))


def _write_images(
    result: Fit, scans: Scans, folder: Path, stamp: str, pool: Executor
) -> tuple[Volume | None, list[Future]]:
    """Writes the transforms, and returns the moved MR while `pool` writes what they carry over."""
    there, back = result.transform.to_itk()
    require_room(folder, 8 * (there.GetNumberOfParameters() + back.GetNumberOfParameters()))
    for name, transform in {"mr_to_ultrasound.h5": there, "ultrasound_to_mr.h5": back}.items():
        sitk.WriteTransform(transform, str(folder / name))
        with h5py.File(folder / name, "r+") as file:
            file.attrs["provenance"] = stamp
    reference = scans.sweep or result.boundary.mask
    grid = (
        reference.grid if reference else box_round(result.move(result.motion.surface.vertices), 1)
    )
    masks = {"gland": scans.gland} | {f"target_{safe_name(r.label)}": r.mask for r in scans.regions}

    def write(name: str, volume: Volume) -> None:
        write_volume(folder / f"{name}_in_ultrasound.nii.gz", volume, stamp)

    def write_masks() -> None:
        for name, mask in masks.items():
            write(name, _moved_mask(mask, result, back, grid))

    moved_mr = resample_by(scans.mr, back, grid) if scans.mr else None
    writing = [pool.submit(write_masks)]
    if moved_mr:
        writing.append(pool.submit(write, "mr", moved_mr))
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
    if not array[box].any():  # It is so thin that it fell between the voxels' centres.
        voxels = np.rint(landed).astype(int)
        array[tuple(voxels[((voxels >= 0) & (voxels < grid.shape)).all(axis=1)].T)] = 1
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
