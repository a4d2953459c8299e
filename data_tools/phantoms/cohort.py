"""The built-in cohorts. They go through the real converters, and are cached."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
from filelock import FileLock
from joblib import Parallel, delayed
from tqdm import tqdm

from data_tools.io.files import user_cache
from data_tools.io.outputs import atomic_folder
from data_tools.io.provenance import mark_synthetic
from data_tools.motion.conversion import convert_motion
from data_tools.motion.sources import SourceSettings
from data_tools.motion_records import MotionGrids, MotionRecords
from data_tools.phantoms.anatomy import MOTION_STREAM, ULTRASOUND_STREAM, Anatomy
from data_tools.phantoms.ultrasound import Examination
from data_tools.reporting.tables import write_csv
from data_tools.simulation.cohort import simulate_cohort
from data_tools.simulation.settings import SimulationSettings
from data_tools.ultrasound.canvas import Canvas
from data_tools.ultrasound.conversion import convert_ultrasound
from data_tools.ultrasound.records import UltrasoundRecords
from data_tools.volumes import write_volume

log = logging.getLogger(__name__)

# Raise this with any change to the generator, so that no stale cache is used.
VERSION = 2
MOTION_PATIENTS, SIMULATIONS, ULTRASOUND_PATIENTS = 24, 32, 240
MECHANICS = SimulationSettings(nodes=600)
_FRAMES, _SIDE, _PIXEL_MM = 3, 256, 0.338
_PAPERS_COHORT = 32, 150  # Patients, and frames of each: it had 4,799 in all.


def cache_folder() -> Path:
    return user_cache() / f"phantoms-{VERSION}"


def simulations_folder() -> Path:
    """The motion phantoms' scans, masks and simulations, once `motion_records` has made them."""
    return cache_folder() / "simulations"


def motion_records(grids: MotionGrids) -> MotionRecords:
    def build(output: Path) -> None:
        anatomy = _cached("anatomy", lambda folder: write_anatomy(folder, MOTION_PATIENTS))
        simulated = simulations_folder()
        simulate_cohort(anatomy, simulated, SIMULATIONS, MECHANICS)
        convert_motion(simulated, output, grids, SourceSettings(mesh_units="m", mesh_frame="ras"))

    name = f"motion-{grids.fov_mm:g}-{grids.image_mm:g}-{grids.field_mm:g}"
    return MotionRecords(_cached(name, build))


def ultrasound_records(canvas: Canvas, whole_sweeps: bool = False) -> UltrasoundRecords:
    """A few frames of many patients, or like the paper's, the `whole_sweeps` of a few."""
    shape = _PAPERS_COHORT if whole_sweeps else (ULTRASOUND_PATIENTS, _FRAMES)
    prefix = "whole-" if whole_sweeps else ""

    def build(output: Path) -> None:
        sweeps = _cached(f"{prefix}sweeps", lambda folder: write_sweeps(folder, *shape))
        convert_ultrasound(sweeps / "landmarks.csv", output, canvas)

    name = f"{prefix}ultrasound-{canvas.size}-{canvas.spacing_mm:g}"
    return UltrasoundRecords(_cached(name, build))


def write_anatomy(output: Path, patients: int) -> None:
    with atomic_folder(output) as partial:
        for index in tqdm(range(patients), "Drawing MR", unit="phantom"):
            rng = np.random.default_rng([MOTION_STREAM, index])
            Anatomy(rng).write(partial / f"phantom{index:02d}", rng)


def write_sweeps(output: Path, patients: int, frames: int = _FRAMES) -> None:
    with atomic_folder(output) as partial:
        jobs = (delayed(_write_sweep)(partial, index, frames) for index in range(patients))
        each = tqdm(Parallel(-1, return_as="generator")(jobs), "Drawing sweeps", patients)
        write_csv(partial / "landmarks.csv", [row for rows in each for row in rows])
        mark_synthetic(partial)


def _write_sweep(folder: Path, index: int, frames: int) -> list[dict[str, object]]:
    """Frames between the apex and the base, and their mask."""
    rng, name = np.random.default_rng([ULTRASOUND_STREAM, index]), f"phantom{index:03d}"
    examination = Examination.random(rng, off_centre_mm=5)
    shares = (np.arange(frames) + rng.random()) / frames * 1.7 - 0.85
    image, gland = examination.sweep(shares * examination.anatomy.radii[2], _SIDE, _PIXEL_MM)
    write_volume(folder / f"{name}.nii", image)
    write_volume(folder / f"{name}_gland.nii.gz", gland)
    return [{"patient": name, "image": f"{name}.nii", "mask": f"{name}_gland.nii.gz"}]


def _cached(name: str, build: Callable[[Path], None]) -> Path:
    """`build` makes its folder atomically, so a folder that exists is complete."""
    folder = cache_folder() / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{name}.lock")):
        if not folder.exists():
            log.info("Building synthetic phantom data, once, in %s.", folder)
            build(folder)
    return folder
