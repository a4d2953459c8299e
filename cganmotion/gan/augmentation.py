"""Section 4's random affine: one transform, drawn in mm, moves an image and its field together."""

import numpy as np
import tensorflow as tf
from keras import ops

from cganmotion.settings import Augmentation
from data_tools.training import Tensor


def random_affines(seed: Tensor, count: int, settings: Augmentation) -> tuple[Tensor, Tensor]:
    """Matrices A (count, 3, 3) and shifts t (count, 3) of x -> A x + t, about the cube's centre."""
    angles, stretches, shifts = tf.unstack(tf.random.stateless_uniform((3, count, 3), seed, -1, 1))
    angles *= np.radians(settings.rotation_deg)
    matrices = tf.linalg.diag(1 + settings.stretch * stretches)
    for axis, unit in enumerate(np.eye(3, dtype="float32")):
        angle, cross = angles[:, axis, None, None], np.cross(np.eye(3, dtype="float32"), unit)
        rotation = tf.eye(3) + tf.sin(angle) * cross + (1 - tf.cos(angle)) * (cross @ cross)
        matrices = rotation @ matrices
    return matrices, settings.shift_mm * shifts


def move_images(images: Tensor, matrices: Tensor, shifts: Tensor, mm: float) -> Tensor:
    """y'(A x + t) = y(x), for cubes (batch, X, Y, Z, channels) with voxels of `mm`."""
    return _resample(images, tf.linalg.inv(matrices), shifts / mm)


def move_fields(fields: Tensor, matrices: Tensor, shifts: Tensor, mm: float) -> Tensor:
    """u'(A x + t) = A u(x). The channels are one vector, or several in a row."""
    vectors = ops.reshape(move_images(fields, matrices, shifts, mm), (fields.shape[0], -1, 3))
    return ops.reshape(tf.matmul(vectors, matrices, transpose_b=True), fields.shape)


@tf.function(jit_compile=True, autograph=False)
def _resample(cubes: Tensor, inverses: Tensor, shifts: Tensor) -> Tensor:
    """Trilinear, taking the edge's value beyond it. XLA fuses the eight look-ups into one pass."""
    batch, size, _, _, channels = cubes.shape
    middle = (size - 1) / 2
    axis = ops.arange(size, dtype="float32") - middle
    targets = [ops.reshape(one, (1, -1)) for one in ops.meshgrid(axis, axis, axis, indexing="ij")]
    first, fractions = ops.arange(batch, dtype="int32")[:, None], []
    for row in range(3):
        source = sum(
            inverses[:, row, i, None] * (targets[i] - shifts[:, i, None]) for i in range(3)
        )
        source = ops.clip(source + middle, 0, size - 1)
        low = ops.minimum(ops.floor(source), size - 2)
        first = first * size + ops.cast(low, "int32")
        fractions.append((source - low)[..., None])
    voxels = ops.reshape(cubes, (-1, channels))

    def blend(index: Tensor, row: int) -> Tensor:
        if row == 3:
            return tf.gather(voxels, index)
        near, far = blend(index, row + 1), blend(index + size ** (2 - row), row + 1)
        return near + fractions[row] * (far - near)

    return ops.reshape(blend(first, 0), cubes.shape)
