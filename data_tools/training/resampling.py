"""Affine resampling of squares and cubes, in operations that a GPU and XLA both have."""

import tensorflow as tf
from keras import ops

from data_tools.training import Tensor


@tf.function(jit_compile=True, autograph=False)
def moved_images(images: Tensor, matrices: Tensor, shifts: Tensor) -> Tensor:
    """y'(A x + t) = y(x), with x in voxels from the middle, and the edge's value beyond it.

    `images` are (batch, size, ..., channels). XLA fuses the look-ups of all corners into one pass.
    """
    size, channels, axes = images.shape[1], images.shape[-1], len(images.shape) - 2
    middle, inverses = (size - 1) / 2, tf.linalg.inv(matrices)
    steps = [ops.arange(size, dtype="float32") - middle] * axes
    targets = [ops.reshape(one, (1, -1)) for one in ops.meshgrid(*steps, indexing="ij")]
    first, fractions = tf.range(ops.shape(images)[0])[:, None], []
    for row in range(axes):
        terms = (inverses[:, row, i, None] * (targets[i] - shifts[:, i, None]) for i in range(axes))
        source = ops.clip(sum(terms) + middle, 0, size - 1)
        low = ops.minimum(ops.floor(source), size - 2)
        first = first * size + ops.cast(low, "int32")
        fractions.append((source - low)[..., None])
    voxels = ops.reshape(images, (-1, channels))

    def blend(index: Tensor, row: int) -> Tensor:
        if row == axes:
            return tf.gather(voxels, index)
        near, far = blend(index, row + 1), blend(index + size ** (axes - 1 - row), row + 1)
        return near + fractions[row] * (far - near)

    return ops.reshape(blend(first, 0), (-1, *images.shape[1:]))
