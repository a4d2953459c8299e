"""A transrectal sweep through a phantom that the probe has deformed."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage

from data_tools.geometry import Grid, Volume, origins
from data_tools.motion.mesh import interpolation
from data_tools.phantoms.anatomy import Anatomy, texture
from data_tools.simulation.loads import probe_at, simulate
from data_tools.simulation.pelvis import build_pelvis
from data_tools.simulation.settings import SimulationSettings
from data_tools.ultrasound.annotations import SMALLEST_SLICE_MM2
from data_tools.ultrasound.contours import RAYS, is_clockwise, landmarks_of_mask

MECHANICS = SimulationSettings(nodes=600)
_SIDE, _PIXEL_MM, _STEP_MM = 192, 0.45, 2.0
_COARSE = 6  # Pixels between the points at which the deformation is inverted.
_HALF_FAN = np.radians(75)
_STONE_REACH = np.array([0.4, 0.35, 0.6])  # From the centre, in the gland's radii.
# Across and along the outline. Successive frames then differ by about the paper's 1.7 mm.
_ANNOTATION_SD_MM = (0.6, 1.2)


@dataclass(frozen=True, eq=False)
class PhantomSweep:
    image: Volume  # (x, y, frame), in the MR's space after deformation
    field: Volume
    landmarks: dict[int, np.ndarray]  # Noisy annotations of the frames that cross the gland.


def scan(anatomy: Anatomy, rng: np.random.Generator) -> PhantomSweep:
    masks = anatomy.masks()
    pelvis = build_pelvis(masks["gland"], MECHANICS.nodes, masks["rectum"], masks["bone"])
    simulation = simulate(pelvis, MECHANICS, rng)
    cube = Grid.cube(anatomy.centre, 24, 4.0)
    matrix, _ = interpolation(pelvis.mesh, cube.points().reshape(-1, 3))
    field = Volume((matrix @ simulation.displacements).reshape(*cube.shape, 3), cube)

    shape = (_SIDE, _SIDE, round(2 * (anatomy.radii[2] + 4) / _STEP_MM))
    axes = np.diag([-_PIXEL_MM, -_PIXEL_MM, _STEP_MM])
    middle = anatomy.centre + field.at(anatomy.centre) + rng.uniform([-4, -4, 0], [4, 4, 0])
    grid = Grid(shape, from_matvec(axes, middle - axes @ (np.array(shape) - 1) / 2))
    points = grid.points()
    coarse = np.linspace(0, _SIDE - 1, _SIDE // _COARSE)
    sparse = grid.to_mm(np.stack(np.meshgrid(coarse, coarse, range(shape[2]), indexing="ij"), -1))
    spread = ndimage.zoom(np.eye(len(coarse)), (_COARSE, 1), order=1)
    before = origins(field, sparse, tolerance_mm=0.05)
    tissue = np.einsum("ai,bj,ijkc->abkc", spread, spread, before, optimize=True)

    scanner = _Scanner(anatomy, rng)
    shifts, growths = probe_at(pelvis, simulation.parameters, points[0, 0, :, 2])
    frames, landmarks = [], {}
    for k in range(shape[2]):
        gland, probe = anatomy.gland(tissue[:, :, k]), (pelvis.probe + shifts[k])[:2]
        radius = pelvis.radius_mm + growths[k]
        offsets = points[:, :, k, :2] - probe
        frames.append(scanner.frame(tissue[:, :, k], gland, offsets, radius))
        mask = ((gland < 1) & (np.linalg.norm(offsets, axis=-1) > radius)).T
        if mask.sum() * _PIXEL_MM**2 > 4 * SMALLEST_SLICE_MM2:
            landmarks[k] = _annotate(landmarks_of_mask(mask), rng)
    return PhantomSweep(Volume(np.stack(frames, axis=-1), grid), field, landmarks)


def _annotate(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    while True:
        across, along = (rng.normal(0, sd / _PIXEL_MM, (6, 1)) for sd in _ANNOTATION_SD_MM)
        noisy = points + across * RAYS + along * RAYS[:, ::-1] * [-1, 1]
        if is_clockwise(noisy):
            return noisy


class _Scanner:
    """One patient's echoes. Contrast, stones and weak stretches persist from frame to frame."""

    def __init__(self, anatomy: Anatomy, rng: np.random.Generator) -> None:
        self.anatomy, self.rng = anatomy, rng
        self.gland_echo, self.capsule_echo = rng.uniform(0.35, 0.6), rng.uniform(0.2, 1.0)
        self.attenuation = rng.uniform(0.004, 0.014)
        count = rng.integers(2, 6)
        self.stones = anatomy.centre + rng.uniform(-1, 1, (count, 3)) * _STONE_REACH * anatomy.radii
        self.stone_radii = rng.uniform([3, 1, 6], [10, 2, 16], (count, 3))
        self.waves = rng.normal(0, 0.12, (3, 16)).astype(np.float32)
        self.phases = rng.uniform(0, 2 * np.pi, 16).astype(np.float32)

    def frame(
        self, tissue: np.ndarray, gland: np.ndarray, offsets: np.ndarray, radius: float
    ) -> np.ndarray:
        """`tissue` is where each pixel lay before deformation; `offsets` are from the probe."""
        depth, angle = (
            np.linalg.norm(offsets, axis=-1),
            np.arctan2(offsets[..., 0], offsets[..., 1]),
        )
        waves = np.sin(tissue.astype(np.float32) @ self.waves + self.phases)
        clutter, strength = waves[..., :10].sum(-1) / 2.2, waves[..., 10:].sum(-1) / 1.7
        inside = 1 / (1 + np.exp(np.clip((gland - 1) / 0.035, -30, 30)))
        echo = np.exp(0.28 * clutter) * (1 + (self.gland_echo - 1) * inside)
        echo += self.capsule_echo * np.clip(0.6 + strength, 0, 1.5) * _bell(gland - 1.04, 0.04)
        echo *= np.where((self.anatomy.bladder(tissue) < 1) & (gland > 1), 0.08, 1.0)
        echo += 1.2 * _bell(depth - radius - 1, 0.8)
        beam = np.exp(-self.attenuation * (depth - radius))
        for centre, radii in zip(self.stones, self.stone_radii, strict=True):
            stone = np.square((tissue - centre) / radii).sum(axis=-1) < 1
            if stone.any():
                echo[stone] = 4.0
                width = np.ptp(angle[stone]) / 2 + 0.02
                behind = np.clip((depth - depth[stone].mean() - 1) / 2, 0, 1)
                beam *= 1 - 0.99 * behind * np.exp(-(((angle - angle[stone].mean()) / width) ** 4))
        speckle = np.hypot(*(texture(self.rng, depth.shape, (1.3, 0.6)) for _ in range(2)))
        signal = echo * beam * speckle + 0.05 * self.rng.random(depth.shape)
        grey = np.clip(np.log1p(4 * signal) / np.log1p(16), 0, 1)
        return np.where((depth > radius) & (np.abs(angle) < _HALF_FAN), 255 * grey, 0).astype("u1")


def _bell(distance: np.ndarray, width: float) -> np.ndarray:
    return np.exp(-0.5 * (distance / width) ** 2)
