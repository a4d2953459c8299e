"""Neo-Hookean statics, solved by FElupe."""

from dataclasses import dataclass

import felupe
import numpy as np
from scipy import sparse
from scipy.linalg import LinAlgError, solveh_banded
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import spsolve

from data_tools.motion.mesh import Mesh

# Of the reaction forces. Newton converges quadratically, so this leaves about a micrometre.
_TOLERANCE = 1e-3
_ITERATIONS = 8


class NoSolution(Exception):
    """Newton's method did not converge, or an element turned inside out."""


@dataclass(frozen=True, eq=False)
class Problem:
    """Hexahedra in mm, with some displacements prescribed."""

    mesh: Mesh
    shear_pa: np.ndarray  # (elements,)
    bulk_pa: np.ndarray  # (elements,)
    prescribed: np.ndarray  # (nodes, 3) in mm; NaN where a node is free


def solve(problem: Problem) -> np.ndarray:
    """Displacements (nodes, 3) in mm. A load that fails in one step is tried in four."""
    try:
        return _solve(problem, increments=1)
    except NoSolution:
        return _solve(problem, increments=4)


def _solve(problem: Problem, increments: int) -> np.ndarray:
    mesh = felupe.Mesh(problem.mesh.nodes, problem.mesh.elements, "hexahedron")
    field = felupe.FieldContainer([felupe.Field(felupe.RegionHexahedron(mesh), dim=3)])
    material = felupe.NeoHooke(mu=problem.shear_pa[None], bulk=problem.bulk_pa[None])
    material.chunksize = None  # Chunks would not split the per-element moduli.
    solid = felupe.SolidBody(material, field)
    values = problem.prescribed.ravel()
    held, free = np.flatnonzero(~np.isnan(values)), np.flatnonzero(np.isnan(values))
    for increment in range(1, increments + 1):
        try:
            with np.errstate(all="ignore"):
                felupe.newtonraphson(
                    items=[solid],
                    dof0=held,
                    dof1=free,
                    ext0=values[held] * increment / increments,
                    solver=_solve_banded,
                    tol=_TOLERANCE,
                    maxiter=_ITERATIONS,
                    verbose=False,
                )
        except ValueError as error:
            raise NoSolution(str(error)) from error
    if np.linalg.det(field.extract()[0].T).min() <= 0:
        raise NoSolution("an element is inverted")
    return np.array(field[0].values)


def _solve_banded(stiffness: sparse.csr_matrix, forces: np.ndarray) -> np.ndarray:
    """A tube-shaped mesh has a narrow band, where LAPACK's Cholesky beats a general solver."""
    entries = stiffness.tocoo()
    ranks = [np.arange(len(forces)), np.argsort(reverse_cuthill_mckee(stiffness.tocsr(), True))]
    rank = min(ranks, key=lambda one: (one[entries.row] - one[entries.col]).max())
    offsets = rank[entries.row] - rank[entries.col]
    lower = offsets >= 0
    bands = np.zeros((offsets.max() + 1, len(forces)), order="F")
    bands[offsets[lower], rank[entries.col[lower]]] = entries.data[lower]
    try:
        return solveh_banded(bands, forces[np.argsort(rank)], overwrite_ab=True, lower=True)[rank]
    except LinAlgError:  # Far from the solution the stiffness need not be positive definite.
        return spsolve(stiffness.tocsc(), forces)
