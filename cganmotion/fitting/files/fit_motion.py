"""`fit_motion`: from the user's files to a folder of results."""

import importlib
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from scipy.spatial import KDTree

from cganmotion.fitting.boundary import Boundary
from cganmotion.fitting.calibration import Calibration
from cganmotion.fitting.checks import PoorFit
from cganmotion.fitting.files.inputs import is_mask, read_boundary
from cganmotion.fitting.files.outputs import MOVED, Scans, write_fit
from cganmotion.fitting.prior import PatientMotion
from cganmotion.fitting.result import Fit, attempt
from cganmotion.fitting.transform import FARTHEST_TARGET_MM
from cganmotion.model import TrainedModel
from cganmotion.settings import FitSettings
from cganmotion.surface import smooth_gland
from data_tools.errors import InputError
from data_tools.geometry import Volume
from data_tools.io.outputs import atomic_folder, check_apart, output_kind
from data_tools.markups import Markups
from data_tools.sweeps import read_placed_sweep
from data_tools.targets import read_targets
from data_tools.volumes import read_mask, read_mask_in, read_volume

MOST_TARGETS = 10_000
_KIND = "fit"
_PICTURE = "refusal.png"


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
    shared = settings.targets.resolve() == settings.gland.resolve()
    targets, regions = read_targets(
        settings.targets, labels=settings.target_labels, gland_labels=labels if shared else ()
    )
    if len(targets.labels) > MOST_TARGETS:
        raise InputError(f"{settings.targets}: has over {MOST_TARGETS:,} targets.")
    frames = read_placed_sweep(settings.sweep, settings) if settings.sweep else None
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
    causes, result = _misplaced(settings.targets, targets, motion), None
    try:
        result = attempt(motion, boundary, calibration)
        causes += [f"{settings.points}: {result.refusal.cause}"] if result.refusal else []
    except PoorFit as refusal:
        causes.append(f"{settings.points}: {refusal}")
    cause = "\n".join(causes)
    if result is None or (cause and not settings.force):
        # An earlier fit stays as it is, with no refusal of other inputs among its files.
        output = settings.output.resolve()
        folder = (
            output.with_name(f"{output.name}_refused")
            if (output / "fit.json").exists()
            else settings.output
        )
        with atomic_folder(folder, replaces=_KIND) as partial:
            _draw_refusal(partial, motion, boundary, result, targets, sweep, cause)
        advice = " If the inputs are right after all, --force writes the fit." if result else ""
        raise PoorFit(f"{cause}\nSee {folder / _PICTURE}.{advice}")

    described = asdict(settings) | {name: str(path.resolve()) for name, path in inputs.items()}
    del described["output"], described["force"]
    with atomic_folder(settings.output, replaces=_KIND) as partial:
        if cause:
            _draw_refusal(partial, motion, boundary, result, targets, sweep, f"FORCED. {cause}")
        scans = Scans(mr, motion.gland.joined, targets, regions, sweep)
        return write_fit(partial, result, scans, synthetic, cause, described)


def _draw_refusal(
    folder: Path,
    motion: PatientMotion,
    boundary: Boundary,
    result: Fit | None,
    targets: Markups,
    sweep: Volume | None,
    cause: str,
) -> None:
    from cganmotion.fitting.files.figures import refusal_figure
    from data_tools.reporting.figures import save_figure

    figure = refusal_figure(motion, boundary, result, targets, sweep, cause)
    save_figure(figure, folder / _PICTURE, note=cause)


def _motion(
    model: TrainedModel | None, mr: Volume | None, mask: Volume, settings: FitSettings
) -> PatientMotion:
    gland = smooth_gland(mask, settings.gland)
    if model is None:
        if settings.centre_mm:
            raise InputError("--centre_mm: places a motion model's cube, so it needs --ckpt.")
        return PatientMotion.from_gland(gland)
    if mr is None:
        raise InputError("--ckpt: a motion model needs the MR. Pass --image, or leave --ckpt out.")
    return PatientMotion.from_scan(model, mr, gland, settings.centre_mm, settings.seed)


def _misplaced(path: Path, targets: Markups, motion: PatientMotion) -> list[str]:
    away = KDTree(motion.surface.vertices).query(targets.points)[0]
    away[motion.gland.at(targets.points, outside=0.0) > 0.5] = 0
    causes = []
    for label, point, distance in zip(targets.labels, targets.points, away, strict=True):
        if distance > FARTHEST_TARGET_MM:
            causes.append(
                f"{path}: target {label!r} is {distance:.0f} mm outside the gland, where the fit "
                "says little. Check that it was marked on this MR, and whether in RAS or LPS."
            )
        elif motion.fields and not motion.fields.grid.contains(point):
            causes.append(
                f"{path}: target {label!r} lies outside the model's cube. Move it with --centre_mm."
            )
    return causes


def _is_moved(path: Path) -> bool:
    """A list of moved targets says so itself, and so is known even after it has been copied."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(2**12)
    return output_kind(path) == _KIND or MOVED.encode() in start or b"radius90_mm" in start
