"""3D convolutions and resizing. Volumes are (batch, X, Y, Z, channels).

Without AVX-512, oneDNN takes 100 times longer over a 3D kernel's gradient than over the
convolution itself. The planar form finds that one gradient with a 2D kernel instead.
"""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import tensorflow as tf
from keras import ops

from data_tools.nn import Tensor

FORMS = ("native", "planar")
_forced: list[str] = []


@functools.cache
def _fastest_form() -> str:
    if tf.config.list_physical_devices("GPU"):
        return "native"
    extensions = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    avx512 = any(name.startswith(("AVX512", "X86_V4")) for name in extensions)
    return "native" if avx512 and os.environ["TF_ENABLE_ONEDNN_OPTS"] == "1" else "planar"


def current_form() -> str:
    return _forced[-1] if _forced else _fastest_form()


@contextmanager
def use_form(form: str) -> Iterator[None]:
    """Overrides the choice for graphs traced inside, as for export to other hardware."""
    _forced.append(form)
    try:
        yield
    finally:
        _forced.pop()


def conv3d(x: Tensor, kernel: Tensor) -> Tensor:
    """A 3 x 3 x 3 convolution with zero padding; the kernel is (3, 3, 3, in, out)."""
    convolve = _conv if current_form() == "native" else _planar_conv
    return convolve(x, tf.convert_to_tensor(kernel))


def deconv3d(x: Tensor, kernel: Tensor) -> Tensor:
    """A 3 x 3 x 3 transposed convolution of stride 2; the kernel is (3, 3, 3, in, out)."""
    deconvolve = _deconv if current_form() == "native" else _planar_deconv
    return deconvolve(x, ops.swapaxes(kernel, 3, 4))


def resize3d(x: Tensor, size: int) -> Tensor:
    """Trilinear resizing of a cube that keeps its physical extent, averaging as it shrinks."""
    _, old, _, _, channels = x.shape
    if old == size:
        return x
    weights = resize_matrix(old, size)
    along = ops.cast(weights, x.dtype)
    along_last = ops.cast(np.kron(weights.T, np.eye(channels, dtype="float32")), x.dtype)
    x = ops.matmul(along, ops.reshape(x, (-1, old, old * old * channels)))
    x = ops.matmul(along, ops.reshape(x, (-1, old, old * channels)))
    x = ops.matmul(ops.reshape(x, (-1, old * channels)), along_last)
    return ops.reshape(x, (-1, size, size, size, channels))


def resize_matrix(old: int, new: int) -> np.ndarray:
    """(new, old): each new voxel is the mean of a box, at least one old voxel wide."""
    half = max(old / new, 1) / 2
    centres, edges = (np.arange(new)[:, None] + 0.5) * old / new, np.arange(old)
    overlap = np.clip(
        np.minimum(centres + half, edges + 1) - np.maximum(centres - half, edges), 0, 1
    )
    return (overlap / overlap.sum(axis=1, keepdims=True)).astype("float32")


def _conv(x: Tensor, kernel: Tensor) -> Tensor:
    return ops.conv(x, kernel, padding="same")


def _deconv(x: Tensor, kernel: Tensor) -> Tensor:
    return ops.conv_transpose(x, kernel, strides=2, padding="same")


@tf.custom_gradient
def _planar_conv(x: Tensor, kernel: Tensor) -> Tensor:
    def mirrored(weights: Tensor) -> Tensor:
        return ops.swapaxes(ops.flip(weights, (0, 1, 2)), 3, 4)

    def gradients(upstream: Tensor) -> tuple[Tensor, Tensor]:
        # Either of the two can be the one that is copied three times, so the narrower is.
        if x.shape[-1] <= upstream.shape[-1]:
            of_kernel = _kernel_gradient(x, upstream, stride=1)
        else:
            of_kernel = mirrored(_kernel_gradient(upstream, x, stride=1))
        return _conv(upstream, mirrored(kernel)), of_kernel

    return _conv(x, kernel), gradients


@tf.custom_gradient
def _planar_deconv(x: Tensor, kernel: Tensor) -> Tensor:
    def gradients(upstream: Tensor) -> tuple[Tensor, Tensor]:
        of_x = ops.conv(upstream, kernel, strides=2, padding="same")
        return of_x, _kernel_gradient(upstream, x, stride=2)

    return _deconv(x, kernel), gradients


def _kernel_gradient(x: Tensor, upstream: Tensor, stride: int) -> Tensor:
    """Of a convolution of `x`: the three planes that meet an output plane become its channels."""
    _, planes, rows, columns, channels = x.shape
    stack = ops.reshape(x, (-1, planes, rows * columns * channels))
    stack = ops.pad(stack, [(0, 0), (2 - stride, 1), (0, 0)])
    # A gather copies whole planes, where a strided slice copies number by number.
    taps = [tf.gather(stack, tap + np.arange(0, planes, stride), axis=1) for tap in range(3)]
    joined = ops.concatenate([ops.reshape(one, (-1, rows, columns, channels)) for one in taps], -1)
    flat = ops.reshape(upstream, (-1, *upstream.shape[2:]))
    shape = (3, 3, 3 * channels, upstream.shape[-1])
    gradient = tf.compat.v1.nn.conv2d_backprop_filter(
        joined, shape, flat, (1, stride, stride, 1), "SAME"
    )
    return ops.moveaxis(ops.reshape(gradient, (3, 3, 3, channels, -1)), 2, 0)
