"""3D convolutions and resizing, each in the form that the hardware runs fastest.

Every form computes the same thing from the same weights. Volumes are (batch, X, Y, Z, channels).
"""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import tensorflow as tf
from keras import ops

from data_tools.nn import Tensor

# native: the library's own kernels. packed: those, with neighbouring voxels sharing a CPU vector.
# planar: packed, through 2D kernels, since oneDNN's 3D gradients are very slow without AVX-512.
FORMS = ("native", "packed", "planar")
_VECTOR_LANES = 16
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
    if current_form() == "native":
        return ops.conv(x, kernel, padding="same")
    *grid, depth, _ = x.shape[1:]
    inputs, outputs = kernel.shape[-2:]
    fitting = (n for n in (8, 4, 2) if depth % n == 0 and n * outputs <= _VECTOR_LANES)
    pack = next(fitting, 1)
    x = ops.reshape(x, (-1, *grid, depth // pack, pack * inputs))
    return ops.reshape(_convolve(x, _packed(kernel, pack), "same"), (-1, *grid, depth, outputs))


def deconv3d(x: Tensor, kernel: Tensor) -> Tensor:
    """A 3 x 3 x 3 transposed convolution of stride 2; the kernel is (3, 3, 3, in, out)."""
    if current_form() != "planar":
        return ops.conv_transpose(x, ops.swapaxes(kernel, 3, 4), strides=2, padding="same")
    # Along an axis, output 2i is w2 x[i-1] + w0 x[i], and output 2i+1 is w1 x[i].
    taps = np.zeros((2, 2, 3), "float32")
    taps[0, 0, 2] = taps[1, 0, 0] = taps[1, 1, 1] = 1
    table = ops.cast(np.einsum("api,bqj,crk->abcpqrijk", taps, taps, taps), kernel.dtype)
    inputs, outputs = kernel.shape[-2:]
    phases = ops.reshape(table, (64, 27)) @ ops.reshape(kernel, (27, -1))
    phases = ops.swapaxes(ops.reshape(phases, (8, 8, inputs, outputs)), 1, 2)
    padded = ops.pad(x, [(0, 0), (1, 0), (1, 0), (1, 0), (0, 0)])
    y = _convolve(padded, ops.reshape(phases, (2, 2, 2, inputs, 8 * outputs)), "valid")
    nx, ny, nz = x.shape[1:4]
    y = ops.transpose(ops.reshape(y, (-1, ny, nz, 2, 2, 2 * outputs)), (0, 3, 1, 4, 2, 5))
    return ops.reshape(y, (-1, 2 * nx, 2 * ny, 2 * nz, outputs))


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


def _packed(kernel: Tensor, pack: int) -> Tensor:
    """The kernel for a volume whose channels hold `pack` successive voxels along Z."""
    if pack == 1:
        return kernel
    block, source, target, tap = np.indices((3, pack, pack, 3))
    table = ((block - 1) * pack + source == target + tap - 1).astype("float32")
    banded = ops.einsum("bstk,xykio->xybsito", ops.cast(table, kernel.dtype), kernel)
    return ops.reshape(banded, (3, 3, 3, pack * kernel.shape[3], pack * kernel.shape[4]))


def _convolve(x: Tensor, kernel: Tensor, padding: str) -> Tensor:
    """In planar form the result has batch and X on one axis."""
    if current_form() != "planar":
        return ops.conv(x, kernel, padding=padding)
    taps, (_, planes, *plane) = kernel.shape[0], x.shape
    stack = ops.reshape(x, (-1, planes, int(np.prod(plane))))
    if padding == "same":
        stack = ops.pad(stack, [(0, 0), (1, 1), (0, 0)])
    kept = stack.shape[1] - taps + 1
    shifted = [ops.reshape(stack[:, tap : tap + kept], (-1, *plane)) for tap in range(taps)]
    joined = ops.reshape(ops.moveaxis(kernel, 0, 2), (taps, taps, -1, kernel.shape[-1]))
    return ops.conv(ops.concatenate(shifted, axis=-1), joined, padding=padding)
