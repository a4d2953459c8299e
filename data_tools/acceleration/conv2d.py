"""Keras's 2D convolution, in the places where it wastes time."""

import numpy as np
from keras import layers, ops

from data_tools.acceleration import winograd
from data_tools.training import Tensor


def convolve(layer: layers.Conv2D, x: Tensor, training: bool) -> Tensor:
    return finished(layer, _convolved(x, ops.convert_to_tensor(layer.kernel)))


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


def _convolved(inputs: Tensor, kernel: Tensor, block: int = 1) -> Tensor:
    """With zero padding, and then `depth_to_space` by `block`."""
    if winograd.pays(inputs, kernel):
        return winograd.convolved(inputs, kernel, block)
    outputs = ops.conv(inputs, kernel, padding="same")
    return outputs if block == 1 else _depth_to_space(outputs, block)


def _depth_to_space(x: Tensor, block: int) -> Tensor:
    """As a transposition, which ONNX Runtime does several times faster than its own operation."""
    _, rows, columns, channels = x.shape
    x = ops.swapaxes(ops.reshape(x, (-1, columns, block, channels // block)), 1, 2)
    return ops.reshape(x, (-1, block * rows, block * columns, channels // block**2))
