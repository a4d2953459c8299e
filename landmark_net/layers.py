"""Keras's 2D convolution, in the places where it wastes time."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

from data_tools.training import Tensor
from data_tools.training.layers import FasterLayer, serializable
from landmark_net import winograd

LARGEST_TINY_MAP = 4


def _convolved(inputs: Tensor, kernel: Tensor, block: int = 1) -> Tensor:
    """With zero padding, and then `depth_to_space` by `block`."""
    if winograd.pays(inputs, kernel):
        return winograd.convolved(inputs, kernel, block)
    tiny = max(inputs.shape[1:3]) <= LARGEST_TINY_MAP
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


@serializable
class Conv2D(FasterLayer, layers.Conv2D):
    """By Winograd's method where that pays.

    It keeps the stock layer's name, by which a checkpoint knows its weights.
    """

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        return _convolved(inputs, kernel)


@serializable
class TrimmedConv2D(FasterLayer, layers.Conv2D):
    """For a tiny map: leaves out the taps that meet only padding."""

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        if (cut := kernel.shape[0] // 2 + 1 - max(inputs.shape[1:3])) > 0:
            side = kernel.shape[0] - 2 * cut
            kernel = ops.slice(kernel, (cut, cut, 0, 0), (side, side, *kernel.shape[2:]))
        return _convolved(inputs, kernel)


@serializable
class UpConv2D(FasterLayer, layers.Conv2D):
    """`UpSampling2D`, then a 5 x 5 `Conv2D`, in 9/25 of the arithmetic.

    Taps that fall on copies of one pixel are summed, which leaves a 3 x 3 kernel for each of the
    four output pixels that an input pixel becomes.
    """

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        batch, rows, columns, _ = input_shape
        return (batch, 2 * rows, 2 * columns, self.filters)

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        source, phase, tap = np.indices((3, 2, 5))
        lands = ((phase + tap) // 2 == source).astype("float32")
        table = np.einsum("api,bqj->abpqij", lands, lands).reshape(36, 25)
        channels = kernel.shape[2]
        summed = ops.matmul(ops.cast(table, inputs.dtype), ops.reshape(kernel, (25, -1)))
        phases = ops.swapaxes(ops.reshape(summed, (9, 4, channels, self.filters)), 1, 2)
        return _convolved(inputs, ops.reshape(phases, (3, 3, channels, -1)), block=2)

    def stock_layers(self) -> list[keras.Layer]:
        upsampling = layers.UpSampling2D(dtype=self.dtype_policy, name=f"{self.name}_upsampling")
        return [upsampling, *super().stock_layers()]
