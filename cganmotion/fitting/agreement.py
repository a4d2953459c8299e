"""How well the moved MR gland agrees with the boundary."""

from dataclasses import dataclass

import numpy as np

from cganmotion.fitting.boundary import Boundary
from cganmotion.fitting.checks import coverage
from cganmotion.fitting.prior import PatientMotion
from cganmotion.fitting.transform import Transform
from cganmotion.surface import Surface, box_round
from data_tools.geometry import Volume, jacobian_determinants

_LATTICE_MM = 1.3


@dataclass(frozen=True)
class Distances:
    mean: float
    p95: float
    largest: float

    @classmethod
    def of(cls, values: np.ndarray) -> "Distances":
        return cls(float(values.mean()), float(np.percentile(values, 95)), float(values.max()))


@dataclass(frozen=True)
class Agreement:
    """What lies beyond a mask's volume counts in no figure but the coverage."""

    dice: float | None  # Points enclose no volume.
    ultrasound_to_mr_mm: Distances
    mr_to_ultrasound_mm: Distances  # To the nearest point, if there is no mask.
    coverage: float

    @classmethod
    def of(cls, transform: Transform, motion: PatientMotion, boundary: Boundary) -> "Agreement":
        moved = Surface(transform.move(motion.surface.vertices), motion.surface.faces)
        outwards, nearest = boundary.tree.query(moved.vertices)
        if boundary.surface:
            outwards = boundary.surface.distances(moved.vertices[boundary.confidence[nearest] > 0])
        return cls(
            _dice(transform, motion, boundary.mask) if boundary.mask else None,
            Distances.of(moved.distances(boundary.uncut_points)),
            Distances.of(outwards),
            coverage(moved.vertices, boundary, motion.radius_mm),
        )

    @property
    def mean_mm(self) -> float:
        return (self.ultrasound_to_mr_mm.mean + self.mr_to_ultrasound_mm.mean) / 2

    @property
    def largest_mm(self) -> float:
        return max(self.ultrasound_to_mr_mm.largest, self.mr_to_ultrasound_mm.largest)


def _dice(transform: Transform, motion: PatientMotion, mask: Volume) -> float:
    """Integrates over the MR gland, each part counting for the volume that it takes up after."""
    points = box_round(motion.surface.vertices, _LATTICE_MM, _LATTICE_MM).points()
    moved, inside = transform.move(points), motion.gland.at(points) > 0.5
    volumes = _LATTICE_MM**3 * jacobian_determinants((moved - points)[None], _LATTICE_MM)[0][inside]
    shared = volumes @ (mask.at(moved[inside], outside=0.0) > 0.5)
    moved_volume = volumes @ mask.grid.contains(moved[inside])
    other = np.count_nonzero(mask.array) * abs(np.linalg.det(mask.grid.affine))
    return float(min(2 * shared / (moved_volume + other), 1))
