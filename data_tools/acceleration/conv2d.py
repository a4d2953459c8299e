"""Keras's 2D convolution, in the places where it wastes time."""

import numpy as np
from keras import layers, ops

from data_tools.acceleration import winograd
from data_tools.training import Tensor

_LARGEST_TINY_MAP = 4


def convolve(layer: layers.Conv2D, x: Tensor, training: bool) -> Tensor:
    kernel = ops.convert_to_tensor(layer.kernel)
    if _is_tiny(x) and (cut := kernel.shape[0] // 2 + 1 - max(x.shape[1:3])) > 0:
        kernel = kernel[cut:-cut, cut:-cut]  # The other taps meet only padding.
    return finished(layer, _convolved(x, kernel))


def upsample_and_convolve(layer: layers.Conv2D, x: Tensor, training: bool) -> Tensor:
    """`UpSampling2D`, then a 5 x 5 kernel, in 9/25 of the arithmetic.

    Taps that fall on copies of one pixel are summed, which leaves a 3 x 3 kernel for each of the
    four output pixels that an input pixel becomes.
    """
    source, phase, tap = np.indices((3, 2, 5))
    lands = ((phase + tap) // 2 == source).astype("float32")
    table, channels = np.einsum("api,bqj->abpqij", lands, lands).reshape(36, 25), x.shape[-1]
    summed = ops.matmul(ops.cast(table, x.dtype), ops.reshape(layer.kernel, (25, -1)))
    phases = ops.swapaxes(ops.reshape(summed, (9, 4, channels, layer.filters)), 1, 2)
    return finished(layer, _convolved(x, ops.reshape(phases, (3, 3, channels, -1)), block=2))


def finished(layer: layers.Layer, y: Tensor) -> Tensor:
    return layer.activation(ops.add(y, layer.bias) if layer.use_bias else y)


def _is_tiny(x: Tensor) -> bool:
    return max(x.shape[1:3]) <= _LARGEST_TINY_MAP


def _convolved(inputs: Tensor, kernel: Tensor, block: int = 1) -> Tensor:
    """With zero padding, and then `depth_to_space` by `block`."""
    if winograd.pays(inputs, kernel):
        return winograd.convolved(inputs, kernel, block)
    tiny = _is_tiny(inputs)
    outputs = _as_products(inputs, kernel) if tiny else ops.conv(inputs, kernel, padding="same")
    return outputs if block == 1 else _depth_to_space(outputs, block)


def _depth_to_space(x: Tensor, block: int) -> Tensor:
    """As a transposition, which ONNX Runtime does several times faster than its own operation."""
    _, rows, columns, channels = x.shape
    x = ops.swapaxes(ops.reshape(x, (-1, columns, block, channels // block)), 1, 2)
    return ops.reshape(x, (-1, block * rows, block * columns, channels // block**2))


def _as_products(inputs: Tensor, kernel: Tensor) -> Tensor:
    """oneDNN is very slow on a tiny map, so there a convolution is two matrix products."""
    (_, rows, columns, channels), side = inputs.shape, kernel.shape[0]
    down, across = (
        np.array([np.eye(length, k=tap - side // 2) for tap in range(side)])
        for length in (rows, columns)
    )
    taps = np.einsum("iya,jxb->yxijab", down, across).reshape(-1, rows * columns)
    patches = ops.matmul(
        ops.cast(taps, inputs.dtype), ops.reshape(inputs, (-1, rows * columns, channels))
    )
    width = side * side * channels
    outputs = ops.matmul(ops.reshape(patches, (-1, width)), ops.reshape(kernel, (width, -1)))
    return ops.reshape(outputs, (-1, rows, columns, kernel.shape[-1]))
