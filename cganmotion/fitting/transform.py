"""The map from the MR to ultrasound, in a form that ITK can hold and that does not fold."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from cganmotion.fitting.prior import PatientMotion
from data_tools.geometry import LPS_SIGNS, Grid, Volume, determinants, origins
from data_tools.volumes import to_itk

FARTHEST_TARGET_MM = 10.0
_FADE_MM = 20.0
_LEAST_JACOBIAN = 0.1


@dataclass(frozen=True, eq=False)
class Transform:
    """x -> affine(x + field(x)). The field is zero at its edges."""

    affine: np.ndarray
    field: Volume | None = None

    @classmethod
    def sampled(
        cls, move: Callable[[np.ndarray], np.ndarray], motion: PatientMotion
    ) -> "Transform":
        """Follows `move` in and near the gland, and fades to its affine part beyond."""
        low, high = motion.surface.bounds() + [[-FARTHEST_TARGET_MM], [FARTHEST_TARGET_MM]]
        # On a motion model's own lattice, none of its detail is blurred.
        lattice = motion.fields.grid if motion.fields else Grid.cube(0, 1, motion.radius_mm / 4.5)
        first = np.floor(lattice.to_index(low - _FADE_MM)).astype(int)
        last = np.ceil(lattice.to_index(high + _FADE_MM)).astype(int)
        grid = lattice.cropped(tuple(map(slice, first, last + 1)))
        points = grid.points().reshape(-1, 3)
        moved, inside = move(points), motion.gland.at(points, outside=0.0) > 0.5
        homogeneous = np.column_stack([points[inside], np.ones(inside.sum())])
        affine = np.vstack([np.linalg.lstsq(homogeneous, moved[inside])[0].T, [0, 0, 0, 1]])
        beyond = np.clip(np.maximum(low - points, points - high) / _FADE_MM, 0, 1)
        fade = np.prod(1 - beyond**2 * (3 - 2 * beyond), axis=1, keepdims=True)
        field = fade * (apply_affine(np.linalg.inv(affine), moved) - points)
        return cls(affine, unfolded(Volume(field.reshape(*grid.shape, 3), grid)))

    def move(self, points: np.ndarray) -> np.ndarray:
        return apply_affine(self.affine, points + self.field.at(points) if self.field else points)

    def to_itk(self) -> tuple[sitk.Transform, sitk.Transform]:
        """This transform and its inverse. ITK is in LPS, and applies a composite's last first."""
        matrix, shift = LPS_SIGNS[:, None] * self.affine[:3, :3] * LPS_SIGNS, self.affine[:3, 3]
        affine = sitk.AffineTransform(matrix.ravel().tolist(), (LPS_SIGNS * shift).tolist())
        if self.field is None:
            return affine, affine.GetInverse()
        # The inverse is finer than the field, whose kinks it has.
        coarse = self.field.grid
        shape = tuple(2 * length - 1 for length in coarse.shape)
        grid = Grid(shape, coarse.affine @ from_matvec(np.eye(3) / 2))
        inverse = Volume(origins(self.field, grid.points(), 0.005) - grid.points(), grid)
        there, back = (
            sitk.DisplacementFieldTransform(to_itk(one)) for one in (self.field, inverse)
        )
        return (
            sitk.CompositeTransform([affine, there]),
            sitk.CompositeTransform([back, affine.GetInverse()]),
        )


def unfolded(field: Volume) -> Volume:
    """The field, smoothed round any cell that it crushes or turns inside out."""
    array = field.array.copy()
    while (crushed := _least_jacobians(array / field.grid.spacing) < _LEAST_JACOBIAN).any():
        near = ndimage.binary_dilation(np.pad(crushed, (0, 1)), np.ones((3, 3, 3)), 2)
        # Shrinking as well makes sure that this ends, and leaves the edges at zero.
        smooth = 0.99 * ndimage.uniform_filter(array, (3, 3, 3, 1), mode="constant")
        core = (slice(1, -1),) * 3
        array[core][near[core]] = smooth[core][near[core]]
    return Volume(array, field.grid)


def _least_jacobians(field: np.ndarray) -> np.ndarray:
    """For each cell of a field in voxels, the least determinant at its eight corners."""
    components = np.moveaxis(field, -1, 0).astype(np.float32, order="C")
    edges = [np.diff(components, axis=1 + axis) for axis in range(3)]
    for axis in range(3):
        edges[axis][axis] += 1
    least = np.inf
    for i, j, k in itertools.product((slice(None, -1), slice(1, None)), repeat=3):
        corner = edges[0][:, :, j, k], edges[1][:, i, :, k], edges[2][:, i, j]
        least = np.minimum(least, determinants(corner))
    return np.asarray(least)
