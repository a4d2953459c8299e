"""The soft labels of sections 2.1 and 2.2 (Fig. 1). Points are (batch, count, 2) as (x, y)."""

import numpy as np
from keras import ops

# Tails are cut at this many sigmas, before they become denormal numbers, which are slow.
_REACH = 5.0


def _profiles(points: np.ndarray, size: int, sigma: float) -> np.ndarray:
    """(2, batch, count, size): each point's Gaussian along x, and along y."""
    centres = np.moveaxis(points, -1, 0)[..., None].astype(np.float32)
    squares = np.square((np.arange(size, dtype=np.float32) - centres) / np.float32(sigma))
    return np.exp(-0.5 * np.minimum(squares, _REACH**2)) * (squares < _REACH**2)


def landmark_targets(points: np.ndarray, size: int, sigma: float) -> np.ndarray:
    """(batch, 7, size, size): six landmark classes and the shared background, summing to 1.

    Each Gaussian g sets its class's odds against the background, g / (1 - g). A lone landmark
    then has exactly g and 1 - g, and where Gaussians overlap each still reaches 1 at its centre.
    """
    odds = np.zeros((len(points), points.shape[1] + 1, size, size), np.float32)
    odds[:, -1] = 1
    for own, along_x, along_y in zip(odds, *_profiles(points, size, sigma), strict=True):
        for landmark, (x, y) in enumerate(zip(along_x, along_y, strict=True)):
            rows = np.flatnonzero(y)
            gaussian = y[rows, None] * x
            own[landmark, rows] = gaussian / np.maximum(1 - gaussian, 1e-7)
        own *= 1 / own.sum(axis=0)
    return odds


def contour_targets(outlines: np.ndarray, size: int, sigma: float) -> np.ndarray:
    """(batch, size, size, 1): the closed outline blurred by a Gaussian, 1 along its ridge."""
    along_x, along_y = _profiles(outlines, size, sigma)
    spans = np.roll(outlines, -1, axis=1) - np.roll(outlines, 1, axis=1)
    weights = np.linalg.norm(spans, axis=-1, keepdims=True) / (2 * sigma * np.sqrt(2 * np.pi))
    # TensorFlow's product, since NumPy's threads would spin against the training step's.
    blurred = ops.matmul((along_y * weights.astype(np.float32)).swapaxes(1, 2), along_x)
    return np.minimum(blurred, 1)[..., None]
