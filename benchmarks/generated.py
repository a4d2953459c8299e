"""Input of any size for the real converters. Its content is arbitrary."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from data_tools.geometry import Volume
from data_tools.phantoms.anatomy import Anatomy
from data_tools.reporting.tables import write_csv
from data_tools.simulation.loads import simulate
from data_tools.simulation.model_files import write_displacements, write_model
from data_tools.simulation.pelvis import build_pelvis
from data_tools.simulation.settings import SimulationSettings
from data_tools.ultrasound.contours import POINT_COLUMNS, RAYS
from data_tools.volumes import write_volume

_DISTINCT = 16


def write_patients(folder: Path, patients: int, simulations: int) -> None:
    """Each patient has its own MR. Their NiftySim files are hard links to a few real results."""
    rng = np.random.default_rng(0)
    anatomy, results = Anatomy(rng), folder / ".results"
    pelvis, mr = build_pelvis(anatomy.masks()["gland"], 2000), anatomy.mr(rng)
    result = simulate(pelvis, SimulationSettings(), rng)
    write_model(results / "model.xml", result.problem, {})
    for index in range(_DISTINCT):
        signs = 1 - 2 * (index >> np.arange(3) & 1)
        write_displacements(
            results / f"{index}", result.displacements * signs * rng.uniform(0.5, 1)
        )
    for patient in range(patients):
        patient_folder = folder / f"case{patient}"
        noise = rng.integers(-2000, 2000, mr.array.shape, np.int16)  # So that none is a near copy.
        write_volume(patient_folder / "mr.nii", Volume(mr.array + noise, mr.grid))
        os.link(results / "model.xml", patient_folder / "model.xml")
        for index in range(simulations):
            os.link(results / f"{index % _DISTINCT}", patient_folder / f"sim{index}_U.txt")


def write_frames(folder: Path, frames: int, per_patient: int) -> Path:
    """512 x 512 PNG frames at 0.169 mm, and their table."""
    rng, rows = np.random.default_rng(0), []
    folder.mkdir(parents=True)
    for index in range(frames):
        pixels = rng.integers(0, 256, (512, 512), np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.png", compress_level=0)
        points = 256 + rng.uniform(80, 130) * RAYS + rng.uniform(-30, 30, 2)
        row = {"patient": f"p{index // per_patient}", "image": f"{index}.png", "spacing_mm": 0.169}
        rows.append(row | dict(zip(POINT_COLUMNS, points.flat, strict=True)))
    write_csv(folder / "table.csv", rows)
    return folder / "table.csv"
