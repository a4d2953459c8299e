"""Motion records of many varied scans, for a model that has to work on real ones."""

import contextlib
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from joblib import Parallel, delayed
from tqdm import tqdm

from data_tools.io.outputs import atomic_folder
from data_tools.io.records import write_manifest
from data_tools.motion.mesh import interpolation
from data_tools.motion_records import MotionGrids, MotionRecords, write_patient
from data_tools.phantoms.anatomy import MR_STREAM
from data_tools.phantoms.mr import ScannedPelvis
from data_tools.simulation.loads import loaded
from data_tools.simulation.pelvis import build_pelvis
from data_tools.simulation.settings import SimulationSettings
from data_tools.simulation.statics import NoSolution, solve

PHANTOMS, SCANS, SIMULATIONS = 240, 6, 18


def write_varied_records(
    output: Path, grids: MotionGrids, mechanics: SimulationSettings, phantoms: int = PHANTOMS
) -> None:
    """Simulations are slow and scans are quick, so each of a phantom's scans is a patient.

    A fold of these records therefore holds out scans, and not anatomy.
    """
    with atomic_folder(output) as folder:
        jobs = (delayed(_write_scans)(folder, index, grids, mechanics) for index in range(phantoms))
        written = tqdm(Parallel(-1, return_as="generator")(jobs), "Simulating", phantoms)
        patients = list(chain.from_iterable(written))
        content = {"synthetic": True, "grids": asdict(grids), "patients": patients}
        write_manifest(folder, MotionRecords.kind, content)


def _write_scans(
    folder: Path, index: int, grids: MotionGrids, mechanics: SimulationSettings
) -> list[dict[str, Any]]:
    rng = np.random.default_rng([MR_STREAM, index])
    phantom = ScannedPelvis(rng)
    pelvis = build_pelvis(phantom.gland(), mechanics.nodes)
    # So few independent draws would move a patient's mean field more than its anatomy does.
    design = scipy.stats.qmc.LatinHypercube(
        len(mechanics.ranges), optimization="random-cd", rng=rng
    )
    solutions = {}
    for number, shares in enumerate(design.random(SIMULATIONS)):
        with contextlib.suppress(NoSolution):
            solutions[f"sim{number:03d}"] = solve(loaded(pelvis, mechanics.at(shares)))
    entries = []
    for scan in range(SCANS):
        name, image = f"phantom{index:03d}-{scan}", grids.prepare(phantom.scan(rng))
        points = grids.field_grid(image.grid.centre).points()
        matrix, _ = interpolation(pelvis.mesh, points.reshape(-1, 3))
        fields = ((key, (matrix @ moved).reshape(points.shape)) for key, moved in solutions.items())
        entries.append(write_patient(folder / f"{name}.tfrecord", name, image, fields))
    return entries
