"""Trilinear hexahedra with eight Gauss points: what a mesh gives all of its simulations."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from data_tools.motion.mesh import HEX_CORNERS, Mesh, hexahedron_shapes


def cofactors(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of matrices (3, 3, ...), with their determinants."""
    (a, b, c), (d, e, f), (g, h, i) = matrices
    found = np.array(
        [
            [e * i - f * h, f * g - d * i, d * h - e * g],
            [c * h - b * i, a * i - c * g, b * g - a * h],
            [b * f - c * e, c * d - a * f, a * e - b * d],
        ]
    )
    return found, a * found[0, 0] + b * found[0, 1] + c * found[0, 2]


class Elements:
    """`free` marks the coordinates, three to a node, that are to be solved for."""

    def __init__(self, mesh: Mesh, free: np.ndarray) -> None:
        _, slopes = hexahedron_shapes(HEX_CORNERS / np.sqrt(3))  # (point, corner, 3)
        jacobians = np.einsum("eai,gaj->ijeg", mesh.nodes[mesh.elements], slopes, optimize=True)
        adjoints, self.volumes = cofactors(jacobians)  # (elements, points)
        gradients = np.einsum("ijeg,gaj->iega", adjoints / self.volumes, slopes, optimize=True)

        corners = np.broadcast_to(mesh.elements[:, None], gradients.shape).ravel()
        # From values at the nodes to their derivatives along each axis at each Gauss point.
        self.derivatives = sparse.csr_array(
            (gradients.ravel(), corners, np.arange(0, gradients.size + 1, 8)),
            (gradients.size // 8, len(mesh.nodes)),
        )
        self.order = _narrowest_order(mesh, free)
        weighted = gradients * np.sqrt(self.volumes)[..., None]
        self._plan_stiffness(mesh, weighted.astype(np.float32), free)

    def stiffness(self, shear: np.ndarray, bulk: np.ndarray) -> np.ndarray:
        """At rest, as the lower bands that LAPACK takes, for the coordinates in `order`."""
        values = shear[self._owners] * self._per_shear + bulk[self._owners] * self._per_bulk
        bands = np.zeros((len(self.order), self._width), np.float32)
        np.add.at(bands.reshape(-1), self._places, values.astype(np.float32))
        return bands.T

    def _plan_stiffness(self, mesh: Mesh, weighted: np.ndarray, free: np.ndarray) -> None:
        rows = np.moveaxis(weighted, 0, -1).reshape(-1, 8, 24)
        products = (rows.swapaxes(1, 2) @ rows).reshape(-1, 8, 3, 8, 3)
        per_shear = products.swapaxes(2, 4) - np.float32(2 / 3) * products
        dots = np.einsum("eaibi->eab", products)
        for axis in range(3):
            per_shear[:, :, axis, :, axis] += dots
        rank = np.full(len(free), -1, np.int32)
        rank[self.order] = np.arange(len(self.order))
        ranks = rank.reshape(-1, 3)[mesh.elements].reshape(-1, 24)
        offsets = ranks[:, :, None] - ranks[:, None]
        entries = np.flatnonzero((offsets >= 0) & (ranks[:, None] >= 0))
        offsets, self._owners = offsets.ravel()[entries], entries // 24**2
        self._width = int(offsets.max()) + 1
        self._places = ranks[self._owners, entries % 24].astype(int) * self._width + offsets
        self._per_shear, self._per_bulk = per_shear.ravel()[entries], products.ravel()[entries]


def _narrowest_order(mesh: Mesh, free: np.ndarray) -> np.ndarray:
    """The free coordinates, numbered so that the stiffness matrix has a narrow band."""
    moving = np.flatnonzero(free.reshape(-1, 3).any(axis=1))
    starts = np.arange(0, mesh.elements.size + 1, 8)
    shape = (len(mesh.elements), len(mesh.nodes))
    corners = sparse.csr_array((np.ones(starts[-1]), mesh.elements.ravel(), starts), shape)
    links = (corners.T @ corners).tocsr()[moving][:, moving]
    first, second = links.nonzero()
    orders = [np.arange(len(moving)), reverse_cuthill_mckee(links, True)]
    best = min(orders, key=lambda one: (np.argsort(one)[first] - np.argsort(one)[second]).max())
    coordinates = (3 * moving[best, None] + np.arange(3)).ravel()
    return coordinates[free[coordinates]]
