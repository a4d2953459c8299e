"""The random probe position, balloon and tissue stiffness of one simulation."""

from dataclasses import dataclass

import numpy as np

from data_tools.errors import InputError
from data_tools.simulation.pelvis import Pelvis
from data_tools.simulation.settings import SimulationSettings
from data_tools.simulation.statics import NoSolution, Problem, solve

BULK_PER_SHEAR = 10.0
_BALLOON_SD_MM = 20.0
_MOST_DRAWS = 20


@dataclass(frozen=True, eq=False)
class Simulation:
    problem: Problem
    displacements: np.ndarray
    parameters: dict[str, float]


def probe_at(pelvis: Pelvis, drawn: dict[str, float], z: np.ndarray) -> tuple[np.ndarray, ...]:
    """At heights `z`: how far the probe's axis moves (n, 3), and how much its radius grows (n,)."""
    height = z - pelvis.probe[2]
    shift = [drawn[f"shift_{way}_mm"] for way in ("right", "anterior", "superior")]
    slope = np.tan(np.radians([drawn["tilt_right_deg"], drawn["tilt_anterior_deg"], 0]))
    growth = drawn["balloon_mm"] * np.exp(-0.5 * (height / _BALLOON_SD_MM) ** 2)
    return shift + height[:, None] * slope, growth


def simulate(pelvis: Pelvis, settings: SimulationSettings, rng: np.random.Generator) -> Simulation:
    """Draws again whenever there is no valid solution, and counts how often."""
    for redraws in range(_MOST_DRAWS):
        drawn = settings.draw(rng)
        problem = loaded(pelvis, drawn)
        try:
            return Simulation(problem, solve(problem), {**drawn, "redraws": redraws})
        except NoSolution:
            continue
    raise InputError(f"{_MOST_DRAWS} draws in a row had no solution. Narrow the probe's ranges.")


def loaded(pelvis: Pelvis, drawn: dict[str, float]) -> Problem:
    wall = pelvis.mesh.nodes[pelvis.wall]
    moved, growth = probe_at(pelvis, drawn, wall[:, 2])
    outward = (wall - pelvis.probe) * [1, 1, 0] / pelvis.radius_mm
    prescribed = np.full(pelvis.mesh.nodes.shape, np.nan)
    prescribed[pelvis.fixed] = 0
    prescribed[pelvis.wall] = moved + growth[:, None] * outward
    shear = np.where(pelvis.in_gland, drawn["gland_shear_pa"], drawn["tissue_shear_pa"])
    return Problem(pelvis.mesh, shear, BULK_PER_SHEAR * shear, prescribed)
