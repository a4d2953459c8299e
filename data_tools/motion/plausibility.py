"""Whether a field is motion that tissue can make, and whether a mesh is of this gland."""

from pathlib import Path

import numpy as np

from data_tools.errors import InputError
from data_tools.geometry import LPS_SIGNS, jacobian_determinants
from data_tools.motion.mesh import Mesh, interpolation

LEAST_MM, MOST_MM = 0.03, 50.0  # Of a field's largest displacement.
_VOLUME_RATIOS = (0.4, 2.5)
_MOST_FOLDED = 0.1
LEAST_MESHED = 0.8
_RECTUM_BEHIND_MM, _RECTUM_WITHIN_MM, _CLEARLY_MM = 10.0, 15.0, 8.0


def check_field(path: Path, field: np.ndarray, spacing_mm: float) -> None:
    largest = np.linalg.norm(field, axis=-1).max()
    ratios = jacobian_determinants(field[None], spacing_mm)
    if not LEAST_MM <= largest <= MOST_MM:
        cause = f"it moves tissue by up to {largest:.3g} mm, not {LEAST_MM:g} to {MOST_MM:g}"
    elif not _VOLUME_RATIOS[0] < np.median(ratios) < _VOLUME_RATIOS[1]:
        cause = f"it makes most tissue {np.median(ratios):.2g} times as large"
    elif (ratios <= 0).mean() > _MOST_FOLDED:
        cause = f"it turns {(ratios <= 0).mean():.0%} of the tissue inside out"
    else:
        return
    raise InputError(
        f"{path}: is not motion that a probe can cause: {cause}. Check that it holds "
        "displacements and not positions or an image, and check its units."
    )


def meshed_share(mesh: Mesh, gland: np.ndarray) -> float:
    """Of the gland's points, for a mesh in RAS mm."""
    return float(interpolation(mesh, gland[:: 1 + len(gland) // 2000])[1].mean())


def fits_better_turned(mesh: Mesh, displacements: np.ndarray, gland: np.ndarray) -> bool:
    """Whether the gland is clearly more at home in the mesh once RAS and LPS are exchanged."""
    turned = Mesh(mesh.nodes * LPS_SIGNS, mesh.elements)
    # A probe moves the rectal wall most, and that lies just behind the gland.
    lengths = np.linalg.norm(displacements, axis=1)
    rectum = np.array([gland[:, 0].mean(), gland[:, 1].min() - _RECTUM_BEHIND_MM])
    given, other = (
        np.linalg.norm(one.nodes[lengths > 0.5 * lengths.max(), :2].mean(axis=0) - rectum)
        for one in (mesh, turned)
    )
    probe_fits = other < _RECTUM_WITHIN_MM and given > other + _CLEARLY_MM
    if probe_fits or meshed_share(mesh, gland) < LEAST_MESHED:
        return meshed_share(turned, gland) >= LEAST_MESHED
    return False
