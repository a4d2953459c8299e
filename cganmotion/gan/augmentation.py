"""Section 4's random affine: one transform, drawn in mm, moves an image and its field together."""

import numpy as np
import tensorflow as tf
from keras import ops

from cganmotion.settings import Augmentation
from data_tools.training import Tensor
from data_tools.training.resampling import moved_images


def random_affines(seed: Tensor, count: int, settings: Augmentation) -> dict[str, Tensor]:
    """Each `matrix` A and `shift_mm` t of x -> A x + t, about the cube's centre."""
    angles, stretches, shifts = tf.unstack(tf.random.stateless_uniform((3, count, 3), seed, -1, 1))
    angles *= np.radians(settings.rotation_deg)
    matrices = tf.linalg.diag(1 + settings.stretch * stretches)
    for axis, unit in enumerate(np.eye(3, dtype="float32")):
        angle, cross = angles[:, axis, None, None], np.cross(np.eye(3, dtype="float32"), unit)
        rotation = tf.eye(3) + tf.sin(angle) * cross + (1 - tf.cos(angle)) * (cross @ cross)
        matrices = rotation @ matrices
    return {"matrix": matrices, "shift_mm": settings.shift_mm * shifts}


def augmented(batch: dict[str, Tensor], fov_mm: float) -> tuple[Tensor, Tensor]:
    """Its `field` and `image` after its affine, if it has one: u'(A x + t) = A u(x).

    Both are cubes of `fov_mm`. A field's channels are one vector, or several in a row.
    """
    field, image = batch["field"], batch.get("image")
    if "matrix" not in batch:
        return field, image
    field, image = (
        moved_images(cube, batch["matrix"], batch["shift_mm"] * cube.shape[1] / fov_mm)
        for cube in (field, batch["image"])
    )
    vectors = ops.reshape(field, (ops.shape(field)[0], -1, 3))
    turned = tf.matmul(vectors, batch["matrix"], transpose_b=True)
    return ops.reshape(turned, (-1, *field.shape[1:])), image
