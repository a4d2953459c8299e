"""The soft labels of sections 2.1 and 2.2 (Fig. 1). Points are (batch, count, 2) as (x, y)."""

import math

from keras import ops

from data_tools.nn import Tensor


def _profiles(points: Tensor, size: int, sigma: float) -> tuple[Tensor, Tensor]:
    """Each point's Gaussian along x and along y, both (batch, size, count)."""
    pixels = ops.arange(size, dtype="float32")[:, None]
    along_x, along_y = (
        ops.exp(-0.5 * ops.square((pixels - points[:, None, :, axis]) / sigma)) for axis in (0, 1)
    )
    return along_x, along_y


def landmark_targets(points: Tensor, size: int, sigma: float) -> Tensor:
    """(batch, size, size, 7): six landmark classes and the shared background, summing to 1.

    Each Gaussian g sets its class's odds against the background, g / (1 - g). A lone landmark
    then has exactly g and 1 - g, and where Gaussians overlap each still reaches 1 at its centre.
    """
    along_x, along_y = _profiles(points, size, sigma)
    gaussians = along_y[:, :, None] * along_x[:, None]
    odds = gaussians / ops.maximum(1 - gaussians, 1e-7)
    odds = ops.concatenate([odds, ops.ones_like(odds[..., :1])], axis=-1)
    return odds / ops.sum(odds, axis=-1, keepdims=True)


def contour_targets(outlines: Tensor, size: int, sigma: float) -> Tensor:
    """(batch, size, size, 1): the closed outline blurred by a Gaussian, 1 along its ridge."""
    along_x, along_y = _profiles(outlines, size, sigma)
    spans = ops.roll(outlines, -1, axis=1) - ops.roll(outlines, 1, axis=1)
    lengths = ops.sqrt(ops.sum(spans * spans, axis=-1))[:, None] / 2
    blurred = ops.matmul(along_y * lengths, ops.swapaxes(along_x, 1, 2))
    return ops.minimum(blurred / (sigma * math.sqrt(2 * math.pi)), 1.0)[..., None]
