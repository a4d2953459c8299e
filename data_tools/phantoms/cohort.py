"""The built-in cohorts. They go through the real converters, and are cached."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from data_tools.io.files import user_cache
from data_tools.io.outputs import atomic_folder
from data_tools.motion.conversion import convert_motion
from data_tools.motion.sources import SourceSettings
from data_tools.motion_records import MotionGrids, MotionRecords
from data_tools.phantoms.anatomy import MOTION_STREAM, Anatomy
from data_tools.phantoms.sweeps import write_annotated_sweeps, write_sweeps
from data_tools.phantoms.varied import write_varied_records
from data_tools.simulation.cohort import simulate_cohort
from data_tools.simulation.settings import SimulationSettings
from data_tools.ultrasound.canvas import Canvas
from data_tools.ultrasound.conversion import convert_ultrasound
from data_tools.ultrasound.records import UltrasoundRecords

log = logging.getLogger(__name__)

# Raise this with any change to the generator, so that no stale cache is used.
VERSION = 2
MOTION_PATIENTS, SIMULATIONS, ULTRASOUND_PATIENTS = 24, 32, 240
MECHANICS = SimulationSettings(nodes=600)
# The paper's 32 patients had 4,799 frames. Its three test patients are too few to rank methods.
_ANNOTATED = {"paper": (range(32), 150), "further": (range(1000, 1064), 50)}


def cache_folder() -> Path:
    return user_cache() / f"phantoms-{VERSION}"


def simulations_folder() -> Path:
    """The motion phantoms' scans, masks and simulations, once `motion_records` has made them."""
    return cache_folder() / "simulations"


def motion_records(grids: MotionGrids) -> MotionRecords:
    def build(output: Path) -> None:
        anatomy = cached("anatomy", lambda folder: write_anatomy(folder, MOTION_PATIENTS))
        simulated = simulations_folder()
        simulate_cohort(anatomy, simulated, SIMULATIONS, MECHANICS)
        convert_motion(simulated, output, grids, SourceSettings(mesh_units="m", mesh_frame="ras"))

    return MotionRecords(cached(_motion_name(grids), build))


def varied_motion_records(grids: MotionGrids) -> MotionRecords:
    """What the shipped motion model learnt from."""
    build = partial(write_varied_records, grids=grids, mechanics=SimulationSettings())
    return MotionRecords(cached(f"varied-{_motion_name(grids)}", build))


def _motion_name(grids: MotionGrids) -> str:
    return f"motion-{grids.fov_mm:g}-{grids.image_mm:g}-{grids.field_mm:g}"


def ultrasound_records(canvas: Canvas) -> UltrasoundRecords:
    """A few frames of many patients, with exact masks."""
    return _converted("", partial(write_sweeps, patients=ULTRASOUND_PATIENTS), canvas)


def annotated_records(canvas: Canvas, cohort: str = "paper") -> UltrasoundRecords:
    """Whole sweeps with noisy landmarks: of as many patients as the `paper`, or `further` ones."""
    patients, frames = _ANNOTATED[cohort]
    write = partial(write_annotated_sweeps, patients=patients, frames=frames)
    return _converted(f"{cohort}-", write, canvas)


def _converted(prefix: str, write: Callable[[Path], None], canvas: Canvas) -> UltrasoundRecords:
    def build(output: Path) -> None:
        convert_ultrasound(cached(f"{prefix}sweeps", write) / "landmarks.csv", output, canvas)

    name = f"{prefix}ultrasound-{canvas.size}-{canvas.spacing_mm:g}"
    return UltrasoundRecords(cached(name, build))


def write_anatomy(output: Path, patients: int) -> None:
    with atomic_folder(output) as folder:
        for index in tqdm(range(patients), "Drawing MR", unit="phantom"):
            rng = np.random.default_rng([MOTION_STREAM, index])
            Anatomy(rng).write(folder / f"phantom{index:02d}", rng)


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """`build` makes its folder atomically, so a folder that exists is complete."""
    folder = cache_folder() / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f".{name}.lock")):
        if not folder.exists():
            log.info("Building synthetic phantom data, once, in %s.", folder)
            build(folder)
    return folder
