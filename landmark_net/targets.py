"""The soft labels of sections 2.1 and 2.2 (Fig. 1). Points are (batch, count, 2) as (x, y)."""

import numpy as np
from keras import ops

from data_tools.training import Tensor

# Tails are cut at this many sigmas, before they become denormal numbers, which are slow.
_REACH = 5.0


def _profiles(points: Tensor, size: int, sigma: float) -> list[Tensor]:
    """Each point's Gaussian along x, and along y: two of (batch, count, size)."""
    centres = ops.moveaxis(ops.cast(points, "float32"), -1, 0)[..., None]
    squares = ops.square((ops.arange(size, dtype="float32") - centres) / sigma)
    gaussians = ops.exp(-0.5 * ops.minimum(squares, _REACH**2))
    return ops.unstack(ops.where(squares < _REACH**2, gaussians, 0.0))


def landmark_targets(points: Tensor, size: int, sigma: float) -> Tensor:
    """(batch, size, size, 7): six landmark classes and the shared background, summing to 1.

    Each Gaussian g sets its class's odds against the background, g / (1 - g). A lone landmark
    then has exactly g and 1 - g, and where Gaussians overlap each still reaches 1 at its centre.
    """
    # The background is a class of one half everywhere, and so has odds of 1.
    along_x, along_y = (
        ops.pad(one, [(0, 0), (0, 1), (0, 0)], constant_values=value)
        for one, value in zip(_profiles(points, size, sigma), (0.5, 1.0), strict=True)
    )
    gaussians = along_y[..., :, None] * along_x[..., None, :]
    odds = gaussians / ops.maximum(1 - gaussians, 1e-7)
    return ops.moveaxis(odds * (1 / ops.sum(odds, axis=1, keepdims=True)), 1, -1)


def contour_targets(outlines: Tensor, size: int, sigma: float) -> Tensor:
    """(batch, size, size, 1): the closed outline blurred by a Gaussian, 1 along its ridge."""
    outlines = ops.cast(outlines, "float32")
    along_x, along_y = _profiles(outlines, size, sigma)
    spans = ops.roll(outlines, -1, axis=1) - ops.roll(outlines, 1, axis=1)
    lengths = ops.sqrt(ops.sum(spans * spans, axis=-1, keepdims=True))
    weights = lengths / float(2 * sigma * np.sqrt(2 * np.pi))
    return ops.minimum(ops.matmul(ops.swapaxes(along_y * weights, 1, 2), along_x), 1.0)[..., None]
