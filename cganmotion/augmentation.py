"""Section 4's random affine: one transform, drawn in mm, moves an image and its field together."""

import numpy as np
import tensorflow as tf
from keras import ops
from scipy.spatial.transform import Rotation

from cganmotion.settings import Augmentation
from data_tools.nn import Tensor


def random_affines(
    rng: np.random.Generator, count: int, settings: Augmentation
) -> tuple[np.ndarray, np.ndarray]:
    """Matrices A (count, 3, 3) and shifts t (count, 3) of x -> A x + t, about the cube's centre."""
    angles, stretches, shifts = rng.uniform(-1, 1, (3, count, 3))
    turns = Rotation.from_euler("xyz", settings.rotation_deg * angles, degrees=True).as_matrix()
    matrices = turns * (1 + settings.stretch * stretches)[:, None, :]
    return matrices.astype(np.float32), (settings.shift_mm * shifts).astype(np.float32)


def move_images(images: np.ndarray, matrices: np.ndarray, shifts: np.ndarray, mm: float) -> Tensor:
    """y'(A x + t) = y(x), for cubes (batch, X, Y, Z, channels) with voxels of `mm`."""
    return _resample(images, np.linalg.inv(matrices), shifts / np.float32(mm))


def move_fields(fields: np.ndarray, matrices: np.ndarray, shifts: np.ndarray, mm: float) -> Tensor:
    """u'(A x + t) = A u(x). The channels are one vector, or several in a row."""
    moved = move_images(fields, matrices, shifts, mm)
    vectors = ops.reshape(moved, (len(fields), -1, 3))
    return ops.reshape(ops.matmul(vectors, matrices.transpose(0, 2, 1)), fields.shape)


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
