"""What `fit_motion` reads and writes."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy.spatial import KDTree

from cganmotion.figures import fit_figure
from cganmotion.fitting import Fit, PatientMotion, PoorFit, fit
from cganmotion.model import TrainedModel
from cganmotion.settings import FitSettings
from cganmotion.surface import box_round, smooth_gland
from data_tools.contours import LANDMARKS, SPACE_COLUMNS
from data_tools.errors import InputError, Problems
from data_tools.figures import save_figure
from data_tools.files import atomic_folder, write_json
from data_tools.geometry import LPS_SIGNS, Grid, Volume, origins
from data_tools.markups import MARKUPS_SUFFIXES, Markups, read_markups, write_markups
from data_tools.reports import markdown_table, write_csv
from data_tools.sweeps import read_stack
from data_tools.synthetic import NOTICE
from data_tools.tables import read_table
from data_tools.volumes import has_suffix, read_mask_in, read_volume, write_volume

TARGET_COLUMNS = ("r_mm", "a_mm", "s_mm")
_FARTHEST_TARGET_MM = 10.0


def read_points(path: Path) -> tuple[np.ndarray, np.ndarray, bool]:
    """Boundary points in RAS mm, their confidences, and whether a phantom's model found them."""
    if has_suffix(path, MARKUPS_SUFFIXES):
        placed = read_markups(path).points
        return placed, np.ones(len(placed)), False
    rows = read_table(path, ["image", "frame"])
    if len({row.text("image") for row in rows}) > 1:
        raise InputError(f"{path}: holds points of several images. Give it one sweep.")
    problems, points, confidence = Problems(), [], []
    for row in (row for row in rows if row.text("status") in ("", "ok")):
        if not any(row.text(column) for column in SPACE_COLUMNS):
            raise InputError(
                f"{path}: has pixels but no positions in mm. Run detect_landmarks on a sweep "
                "that has a position in space, or with --frame_step_mm."
            )
        with problems.gather(f"{row.place}: "):
            points.append([row.number(column) for column in SPACE_COLUMNS])
            confidence += [row.number(f"confidence{n}") for n in range(1, LANDMARKS + 1)]
    problems.raise_if_any()
    synthetic = rows[0].text("synthetic").lower() == "true"
    return np.array(points).reshape(-1, 3), np.array(confidence), synthetic


def read_targets(path: Path) -> Markups:
    if has_suffix(path, MARKUPS_SUFFIXES):
        return read_markups(path)
    rows, problems, points = read_table(path, TARGET_COLUMNS), Problems(), []
    for row in rows:
        with problems.gather(f"{row.place}: "):
            points.append([row.number(column) for column in TARGET_COLUMNS])
    problems.raise_if_any()
    labels = [row.text("label") or str(number) for number, row in enumerate(rows, 1)]
    return Markups(labels, np.array(points))


def fit_motion(model: TrainedModel, settings: FitSettings) -> str:
    """Carries the targets into ultrasound space, writes everything and returns a summary."""
    mr = read_volume(settings.image)
    gland = smooth_gland(read_mask_in(settings.gland, mr))
    if gland.array.max() < 0.9:
        raise InputError(f"{settings.gland}: is too small to be a gland.")
    points, confidence, synthetic = read_points(settings.points)
    synthetic |= model.run.synthetic
    targets = read_targets(settings.targets)
    image = model.grids.prepare(mr, settings.centre_mm, settings.image)
    _check_targets(settings.targets, targets, gland, image.grid)
    sweep = None
    if settings.sweep:
        sweep = read_stack(settings.sweep, settings.spacing_mm, settings.frame_step_mm).volume()
        if len(points) and sweep.grid.contains(points).mean() < 0.8:
            raise InputError(f"{settings.points}: the points do not lie in {settings.sweep}.")
    try:
        result = fit(
            PatientMotion.from_model(model, image, gland, settings.seed), points, confidence
        )
    except PoorFit as refusal:
        raise PoorFit(f"{settings.points}: {refusal}") from None

    moved, radii = (
        Markups(targets.labels, result.move(targets.points)),
        result.radii_mm(targets.points),
    )
    rows = [
        {"label": label, **dict(zip(TARGET_COLUMNS, point, strict=True)), "radius90_mm": radius}
        for label, point, radius in zip(moved.labels, moved.points, radii, strict=True)
    ]
    inverse = _inverse_field(result)
    grid = sweep.grid if sweep else box_round(result.surface().vertices, 1.0)
    moved_mr = _resampled(mr, result, inverse, grid)
    with atomic_folder(settings.output, replaces="fit") as partial:
        write_csv(partial / "targets.csv", [{**row, "synthetic": synthetic} for row in rows])
        notes = [f"90% within {radius:.1f} mm. {NOTICE * synthetic}".strip() for radius in radii]
        write_markups(partial / "targets.mrk.json", moved, notes)
        _write_transforms(result, inverse, partial)
        write_volume(partial / "mr_in_ultrasound.nii.gz", moved_mr)
        figure = fit_figure(mr, targets, sweep or moved_mr, moved, radii, result.surface(), points)
        figure.suptitle(NOTICE * synthetic, fontsize=9)
        save_figure(figure, partial / "overlay.png")
        quality = {n: getattr(result, n) for n in ("residual_mm", "outlier_share", "coverage")}
        write_json(partial / "fit.json", {"synthetic": synthetic, **quality, "targets": rows})
    cells = [
        [row["label"], *(f"{row[n]:.1f}" for n in [*TARGET_COLUMNS, "radius90_mm"])] for row in rows
    ]
    table = markdown_table(["Target", "R (mm)", "A (mm)", "S (mm)", "90% within (mm)"], cells)
    residual = (
        f"Residual {result.residual_mm:.2f} mm; points cover {result.coverage:.0%} of the gland."
    )
    return f"{table}\n\n{residual}" + f"\n{NOTICE}" * synthetic


def _check_targets(path: Path, targets: Markups, gland: Volume, cube: Grid) -> None:
    away = KDTree(gland.grid.to_mm(np.argwhere(gland.array > 0.5))).query(targets.points)[0]
    problems = Problems()
    for label, distance, held in zip(
        targets.labels, away, cube.contains(targets.points), strict=True
    ):
        if distance > _FARTHEST_TARGET_MM:
            problems.messages.append(
                f"{path}: target {label!r} is {distance:.0f} mm outside the gland, where the fit "
                "says little. Check that it was marked on this MR, and that a CSV is in RAS."
            )
        elif not held:
            problems.messages.append(
                f"{path}: target {label!r} lies outside the model's cube. Move it with --centre_mm."
            )
    problems.raise_if_any()


def _inverse_field(result: Fit) -> Volume:
    """Takes deformed positions back to the MR. It is finer than the field, whose kinks it has."""
    field = result.field()
    grid = Grid.cube(field.grid.centre, 3 * field.grid.shape[0], field.grid.spacing[0] * 0.4)
    return Volume(origins(field, grid.points()) - grid.points(), grid)


def _resampled(mr: Volume, result: Fit, inverse: Volume, grid: Grid) -> Volume:
    array = np.empty(grid.shape, np.float32)
    plane = np.moveaxis(np.indices((*grid.shape[:2], 1))[..., 0], 0, -1)
    for k in range(grid.shape[2]):
        deformed = result.unpose(grid.to_mm(plane + [0, 0, k]))
        array[:, :, k] = mr.at(deformed + inverse.at(deformed), outside=0.0)
    return Volume(array, grid)


def _write_transforms(result: Fit, inverse: Volume, folder: Path) -> None:
    """ITK works in LPS, and applies the last transform of a composite first."""
    matrix = LPS_SIGNS[:, None] * result.rotation * LPS_SIGNS
    shift = LPS_SIGNS * result.pose(np.zeros(3))
    rigid = sitk.AffineTransform(matrix.ravel().tolist(), shift.tolist())
    for name, steps in (
        ("mr_to_ultrasound", [rigid, _itk_field(result.field())]),
        ("ultrasound_to_mr", [_itk_field(inverse), rigid.GetInverse()]),
    ):
        sitk.WriteTransform(sitk.CompositeTransform(steps), str(folder / f"{name}.h5"))


def _itk_field(field: Volume) -> sitk.DisplacementFieldTransform:
    image = sitk.GetImageFromArray((field.array * LPS_SIGNS).transpose(2, 1, 0, 3), isVector=True)
    image.SetSpacing(field.grid.spacing.tolist())
    image.SetOrigin((LPS_SIGNS * field.grid.affine[:3, 3]).tolist())
    image.SetDirection(np.diag(LPS_SIGNS).ravel().tolist())
    return sitk.DisplacementFieldTransform(image)
