"""Neo-Hookean statics: the displacements of least strain energy."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import LinAlgError, cho_solve_banded, cholesky_banded

from data_tools.motion.mesh import Mesh
from data_tools.simulation.elements import Elements, cofactors

_TOLERANCE_MM = 3e-4  # Of the last step, which leaves about a micrometre.
_ITERATIONS, _HALVINGS, _MEMORY = 150, 8, 12


class NoSolution(Exception):
    """The solver did not converge, or an element turned inside out."""


@dataclass(frozen=True, eq=False)
class Problem:
    """Hexahedra in mm, with some displacements prescribed."""

    mesh: Mesh
    shear_pa: np.ndarray  # (elements,)
    bulk_pa: np.ndarray  # (elements,)
    prescribed: np.ndarray  # (nodes, 3) in mm; NaN where a node is free


def solve(problem: Problem) -> np.ndarray:
    """Displacements (nodes, 3) in mm. A load that fails in one step is tried in four."""
    solid = _Solid(problem)
    try:
        return solid.loaded(increments=1)
    except NoSolution:
        return solid.loaded(increments=4)


@functools.lru_cache(1)
def _elements(nodes: bytes, elements: bytes, free: bytes) -> Elements:
    """Known by content, since a worker process gets a new copy of the mesh for each simulation."""
    mesh = Mesh(np.frombuffer(nodes).reshape(-1, 3), np.frombuffer(elements, int).reshape(-1, 8))
    return Elements(mesh, np.frombuffer(free, bool))


class _Solid:
    """Factorises its stiffness once, at rest. Newton's method would do so at every iteration."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        mesh, free = problem.mesh, np.isnan(problem.prescribed)
        arrays = mesh.nodes.astype(float), mesh.elements.astype(int), free
        self.elements = _elements(*(one.tobytes() for one in arrays))
        self.shear, self.bulk = (
            (modulus[:, None] * self.elements.volumes).ravel()
            for modulus in (problem.shear_pa, problem.bulk_pa)
        )
        bands = self.elements.stiffness(problem.shear_pa, problem.bulk_pa)
        try:
            self.factor = cholesky_banded(bands, True, lower=True, check_finite=False)
        except LinAlgError as error:
            raise NoSolution("the mesh is not held in place") from error

    def loaded(self, increments: int) -> np.ndarray:
        order, step = (
            self.elements.order,
            np.nan_to_num(self.problem.prescribed).ravel() / increments,
        )
        # So small a load is linear, and its solution is the first guess for each increment.
        step[order] = -1e4 * self._relaxed(self._energy(1e-4 * step)[1])
        displacements = np.zeros_like(step)

        def energy(free: np.ndarray) -> tuple[float, np.ndarray]:
            displacements[order] = free
            return self._energy(displacements)

        for _ in range(increments):
            displacements += step
            displacements[order] = _minimum(energy, self._relaxed, displacements[order])
        return displacements.reshape(-1, 3)

    def _relaxed(self, forces: np.ndarray) -> np.ndarray:
        """The displacements that these forces would cause at rest."""
        return cho_solve_banded((self.factor, True), np.float32(forces), check_finite=False)

    def _energy(self, displacements: np.ndarray) -> tuple[float, np.ndarray]:
        """mu / 2 (J^(-2/3) tr(F'F) - 3) + kappa / 2 (J - 1)^2, and its gradient."""
        derivatives = self.elements.derivatives
        deformation = np.array([derivatives @ one for one in displacements.reshape(-1, 3).T])
        deformation = deformation.reshape(3, 3, -1) + np.eye(3)[..., None]
        adjoints, volumes = cofactors(deformation)
        if volumes.min() <= 0:
            return np.inf, np.zeros(len(self.elements.order))
        stretch = np.einsum("ijp,ijp->p", deformation, deformation)
        shear = self.shear * np.exp(-2 / 3 * np.log(volumes))
        energy = (shear * stretch - 3 * self.shear + self.bulk * (volumes - 1) ** 2).sum() / 2
        pressure = self.bulk * (volumes - 1) - shear * stretch / (3 * volumes)
        stress = shear * deformation + pressure * adjoints
        forces = np.column_stack([one @ derivatives for one in stress.reshape(3, -1)])
        return energy, forces.ravel()[self.elements.order]


def _minimum(
    energy: Callable[[np.ndarray], tuple[float, np.ndarray]],
    precondition: Callable[[np.ndarray], np.ndarray],
    start: np.ndarray,
) -> np.ndarray:
    """L-BFGS. SciPy's takes no preconditioner, and cannot step back from an inverted element."""
    point, (value, gradient) = start, energy(start)
    if not np.isfinite(value):
        raise NoSolution("an element is inverted")
    history: list[tuple[np.ndarray, np.ndarray, float]] = []
    for _ in range(_ITERATIONS):
        rest, shares = -gradient, []
        for moved, change, curvature in reversed(history):
            shares.append(moved @ rest / curvature)
            rest = rest - shares[-1] * change
        step = precondition(rest).astype(float)
        for (moved, change, curvature), share in zip(history, reversed(shares), strict=True):
            step += (share - change @ step / curvature) * moved
        if np.abs(step).max() < _TOLERANCE_MM:
            return point + step
        for _ in range(_HALVINGS):
            if (trial := energy(point + step))[0] < value:
                break
            step /= 2
        else:
            break
        if (curvature := step @ (change := trial[1] - gradient)) > 0:
            history = [*history[1 - _MEMORY :], (step, change, curvature)]
        point, (value, gradient) = point + step, trial
    raise NoSolution("the solver did not converge")
