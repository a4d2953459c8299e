"""Large convolutions on a CPU, in 4/25 (5 x 5) or 1/4 (3 x 3) of the multiplications.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). A convolution is a
product of polynomials, so tile and kernel are evaluated at a few points, multiplied there, and
interpolated back. Each stage is one matrix product, and so are its gradients.
"""

import math

import numpy as np
import tensorflow as tf
from keras import ops

from data_tools.training import Tensor

_TILE = 4
_POINTS = np.array([0, 1, -1, 2, -2, 0.5, -0.5])  # And infinity. These lose little to rounding.
_LEAST_CHANNELS, _LEAST_MULTIPLICATIONS = 32, 5e8
_LARGEST_KERNEL = 2**23  # Transformed, it takes up to four times the memory.


def pays(inputs: Tensor, kernel: Tensor) -> bool:
    """16-bit numbers are too coarse for this one."""
    _, rows, columns, channels = inputs.shape
    return (
        inputs.dtype == "float32"
        and rows % _TILE == columns % _TILE == 0
        and channels >= _LEAST_CHANNELS
        and rows * columns * math.prod(kernel.shape) >= _LEAST_MULTIPLICATIONS
        and math.prod(kernel.shape) <= _LARGEST_KERNEL
    )


def convolved(inputs: Tensor, kernel: Tensor, block: int = 1) -> Tensor:
    """With zero padding, and then `depth_to_space` by `block`, which comes free here."""
    (_, rows, columns, channels), (side, _, _, filters) = inputs.shape, kernel.shape
    span, margin = _TILE + side - 1, side // 2
    of_patch, of_kernel, of_products = _transforms(side)
    padded = ops.pad(inputs, [(0, 0), (margin, margin), (margin, margin), (0, 0)])
    _, height, width, _ = padded.shape
    down, across, top, left = np.indices((span, span, rows // _TILE, columns // _TILE), np.int32)
    pixels = ((_TILE * top + down) * width + _TILE * left + across).reshape(span**2, 1, -1)
    pixels = pixels + height * width * tf.range(ops.shape(inputs)[0])[:, None]
    patches = tf.gather(ops.reshape(padded, (-1, channels)), pixels)
    products = ops.matmul(
        ops.reshape(_mixed(of_patch, patches), (span**2, -1, channels)),
        ops.reshape(_mixed(of_kernel, kernel), (span**2, channels, filters)),
    )
    tiles = ops.reshape(
        _mixed(of_products, products), (_TILE, _TILE, -1, columns // _TILE, block, filters // block)
    )
    shape = (-1, block * rows, block * columns, filters // block**2)
    return ops.reshape(ops.transpose(tiles, (2, 0, 4, 3, 1, 5)), shape)


def _mixed(transform: np.ndarray, values: Tensor) -> Tensor:
    return ops.matmul(transform, ops.reshape(values, (transform.shape[1], -1)))


def _transforms(side: int) -> list[np.ndarray]:
    """B^T, G and A^T, for both axes at once."""
    span = _TILE + side - 1

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack(
            [np.vander(_POINTS[: span - 1], terms, increasing=True), np.eye(terms)[-1]]
        )

    one_axis = np.linalg.inv(evaluation(span)).T, evaluation(side), evaluation(_TILE).T
    return [np.kron(one, one).astype(np.float32) for one in one_axis]
