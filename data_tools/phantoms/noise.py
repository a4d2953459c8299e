"""Smooth random fields."""

import functools

import numpy as np
from scipy import fft, ndimage
from scipy.spatial.transform import Rotation

_SIDE, _GRAIN = 128, 6.0  # Of the periodic cube that `Noise` reads, in voxels.


def texture(rng: np.random.Generator, shape: tuple[int, ...], pixels: object) -> np.ndarray:
    """Smooth noise of unit variance, with features about `pixels` wide."""
    noise = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), pixels, mode="wrap")
    return noise / noise.std()


class Noise:
    """Of unit variance, at any three coordinates. Features are about `widths` across."""

    def __init__(self, rng: np.random.Generator, widths: float | tuple[float, ...]) -> None:
        self.scales = np.copysign(_GRAIN / np.asarray(widths), rng.random(3) - 0.5).tolist()
        # So far from zero that no index is negative.
        self.offsets = (64 * _SIDE + rng.uniform(0, _SIDE, 3)).tolist()

    def __call__(self, *coordinates: np.ndarray | float) -> np.ndarray:
        k, j, i = (
            np.asarray(values * scale + offset).astype(np.int32) & _SIDE - 1
            for values, scale, offset in zip(coordinates, self.scales, self.offsets, strict=True)
        )
        return _cube().take((i * _SIDE + j) * _SIDE + k)


class Waves:
    """A smooth displacement of points (..., 3), by an SD of up to `most` wavelengths."""

    def __init__(self, rng: np.random.Generator, most: float) -> None:
        wavelengths_mm = rng.uniform(35, 110, (6, 1))
        directions = Rotation.random(6, rng=rng).apply([1, 0, 0])
        self.waves = np.float32(2 * np.pi * directions / wavelengths_mm)
        self.phases = np.float32(rng.uniform(0, 2 * np.pi, 6))
        self.amplitudes = np.float32(rng.normal(0, rng.uniform(0, most), (6, 3)) * wavelengths_mm)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return np.sin(points @ self.waves.T + self.phases) @ self.amplitudes


@functools.cache
def _cube() -> np.ndarray:
    """Reading one cube at random places is far quicker than filtering noise for each frame."""
    white = np.random.default_rng(0).standard_normal((_SIDE,) * 3, np.float32)
    cube = fft.irfftn(ndimage.fourier_gaussian(fft.rfftn(white), _GRAIN / 3, _SIDE))
    return (cube / cube.std()).astype(np.float32)
