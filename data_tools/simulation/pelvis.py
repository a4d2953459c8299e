"""A hexahedral mesh of the pelvis, in rings round the rectum."""

from dataclasses import dataclass

import numpy as np

from data_tools.errors import InputError
from data_tools.geometry import Volume
from data_tools.motion.mesh import HEX_CORNERS, Mesh, hexahedron_shapes

GLAND_LIMITS_ML = (2.0, 600.0)
RECTUM_RADIUS_MM = 11.0
_WALL_MM = 3.0  # Between the lumen and the gland.
_PUBIS_RADII_MM = np.array([30.0, 9.0, 16.0])
_MARGIN_MM = 30.0  # Of tissue round the gland and the rectum.
_SHAPE = np.array([12, 18, 9])  # Nodes along, round and out from the rectum, in proportion.


@dataclass(frozen=True, eq=False)
class Pelvis:
    mesh: Mesh
    in_gland: np.ndarray  # (elements,) bool
    wall: np.ndarray  # Nodes of the rectal wall.
    fixed: np.ndarray  # Nodes of the outer boundary and in bone.
    probe: np.ndarray  # The point of the rectum's axis level with the gland's centre.
    radius_mm: float


def build_pelvis(
    gland: Volume, nodes: int, rectum: Volume | None = None, bone: Volume | None = None
) -> Pelvis:
    """Without masks, a straight rectum lies behind the gland and a pubis in front of its apex."""
    inside = gland.grid.to_mm(np.argwhere(gland.array))
    millilitres = len(inside) * abs(np.linalg.det(gland.grid.affine)) / 1000
    if not GLAND_LIMITS_ML[0] <= millilitres <= GLAND_LIMITS_ML[1]:
        raise InputError(
            f"the gland is {millilitres:.3g} mL, outside {GLAND_LIMITS_ML[0]:g} to "
            f"{GLAND_LIMITS_ML[1]:g} mL. Check the mask and its spacing."
        )
    centre = inside.mean(axis=0)
    probe, radius = _rectum(inside, rectum)
    counts = np.round(_SHAPE * (nodes / _SHAPE.prod()) ** (1 / 3)).astype(int)
    mesh = _rings(inside, probe, radius, *counts)

    ring = np.arange(len(mesh.nodes)) % counts[2]
    if bone is None:
        low, high = inside.min(axis=0), inside.max(axis=0)
        pubis = np.array([centre[0], high[1] + 8 + _PUBIS_RADII_MM[1], low[2]])
        in_bone = np.linalg.norm((mesh.nodes - pubis) / _PUBIS_RADII_MM, axis=1) < 1
    else:
        in_bone = bone.at(mesh.nodes, outside=0.0) > 0.5
    quadrature, _ = hexahedron_shapes(HEX_CORNERS / 2)
    share = gland.at(quadrature @ mesh.nodes[mesh.elements], outside=0.0).mean(axis=1)
    fixed = (ring == counts[2] - 1) | (in_bone & (ring > 1))
    in_gland = share >= min(0.5, share.max())
    return Pelvis(mesh, in_gland, np.flatnonzero(ring == 0), np.flatnonzero(fixed), probe, radius)


def _rectum(gland: np.ndarray, mask: Volume | None) -> tuple[np.ndarray, float]:
    """The straight tube that stands for the rectum beside the gland."""
    centre = gland.mean(axis=0)
    x, y, radius = centre[0], np.inf, RECTUM_RADIUS_MM
    if mask is not None:
        lumen = mask.grid.to_mm(np.argwhere(mask.array))
        lumen = lumen[(lumen[:, 2] >= gland[:, 2].min()) & (lumen[:, 2] <= gland[:, 2].max())]
        if not len(lumen) or lumen[:, 1].mean() > centre[1]:
            raise InputError("the rectum mask does not lie behind the gland.")
        x, y = lumen[:, :2].mean(axis=0)
        # The points of a disc lie at an RMS distance of radius / sqrt(2) from its centre.
        radius = float(np.clip(np.sqrt(2 * lumen[:, :2].var(axis=0).sum()), 7, 25))
    reach = radius + _WALL_MM
    near = gland[np.abs(gland[:, 0] - x) < reach]
    clear = near[:, 1] - np.sqrt(reach**2 - (near[:, 0] - x) ** 2)
    y = min(y, np.percentile(clear, 0.2) if len(near) else gland[:, 1].min() - reach)
    return np.array([x, y, centre[2]]), radius


def _rings(
    gland: np.ndarray, probe: np.ndarray, radius: float, along: int, around: int, out: int
) -> Mesh:
    front, back = gland[:, 1].max(), probe[1] - radius
    hub = np.array([gland[:, 0].mean(), (front + back) / 2])
    offset = probe[:2] - hub
    farthest = max(np.linalg.norm(gland[:, :2] - hub, axis=1).max(), np.hypot(*offset) + radius)
    # Rays crowd towards the gland, and slices and rings towards where strain is greatest.
    azimuths = np.linspace(-np.pi, np.pi, around, endpoint=False)
    angles = azimuths - 0.45 * np.sin(azimuths)
    rays = np.column_stack([np.sin(angles), np.cos(angles)])
    ahead = rays @ offset
    lengths = -ahead + np.sqrt(ahead**2 - offset @ offset + (farthest + _MARGIN_MM) ** 2)
    steps = np.linspace(0, 1, out)
    radii = radius + (lengths[:, None] - radius) * (0.45 * steps + 0.55 * steps**2)
    level = np.linspace(-1, 1, along)
    half_height = max(60.0, np.abs(gland[:, 2] - probe[2]).max() + _MARGIN_MM)
    nodes = np.empty((along, around, out, 3))
    nodes[..., :2] = probe[:2] + radii[..., None] * rays[:, None]
    nodes[..., 2] = (probe[2] + half_height * (0.75 * level + 0.25 * level**3))[:, None, None]

    k, j, i = np.indices((along - 1, around, out - 1)).reshape(3, -1, 1)
    dj, di, dk = (HEX_CORNERS.T > 0).astype(int)
    elements = ((k + dk) * around + (j + dj) % around) * out + i + di
    return Mesh(nodes.reshape(-1, 3), elements)
