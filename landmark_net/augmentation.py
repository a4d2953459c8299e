"""Section 2's shifts, rotations and noise. A dataset draws them, and the step applies them."""

import numpy as np
import tensorflow as tf
from keras import ops

from data_tools.training import Tensor, replicas
from data_tools.training.resampling import moved_images
from landmark_net.settings import LandmarkSettings

# Section 2: 30 to 70 pixels of 0.169 mm, and 4 to 7 degrees, either way.
SHIFT_MM = (30 * 0.169, 70 * 0.169)
_LEAST_ROTATION = 4 / 7
_LARGEST_ZOOM = 0.12


def augmented(batch: dict[str, Tensor], seed: Tensor) -> dict[str, Tensor]:
    """Its `image`, `points` and `outline`, after whatever its `augmentation` says."""
    if not (change := batch.get("augmentation")):
        return batch
    image = batch["image"]
    if "matrix" in change:
        # Rows come before columns there, and beyond a border of zeros all is zero.
        padded = ops.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)])
        motion = ops.flip(change["matrix"], (1, 2)), ops.flip(change["shift"], 1)
        image = moved_images(padded, *motion)[:, 1:-1, 1:-1]
    noise = change["noise"][:, None, None, None] * replicas.normal(ops.shape(image), seed)
    return {"image": image + noise, "points": change["points"], "outline": change["outline"]}


def random_motions(
    seed: Tensor, count: int, settings: LandmarkSettings, spacing_mm: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Matrices about the centre, shifts in pixels, and 0 for frames to be left as they are."""
    draws = tf.random.stateless_uniform((count, 5), seed, -1, 1)
    shifts, angles, zooms, thirds = draws[:, :2], draws[:, 2], draws[:, 3], draws[:, 4]
    if settings.augmentation == "combined":
        scales, changed = 1 + _LARGEST_ZOOM * zooms, tf.ones(count)
    else:
        shifted, rotated = tf.cast(thirds < -1 / 3, tf.float32), tf.cast(thirds > 1 / 3, tf.float32)
        shifts = shifted[:, None] * _at_least(shifts, SHIFT_MM[0] / SHIFT_MM[1])
        angles = rotated * _at_least(angles, _LEAST_ROTATION)
        scales, changed = tf.ones(count), shifted + rotated
    angles *= np.radians(settings.turn_deg)
    cos, sin = scales * tf.cos(angles), scales * tf.sin(angles)
    matrices = tf.reshape(tf.stack([cos, -sin, sin, cos], axis=1), (count, 2, 2))
    return matrices, shifts * SHIFT_MM[1] / spacing_mm, changed


def move_points(points: np.ndarray, matrix: np.ndarray, shift: np.ndarray, size: int) -> np.ndarray:
    middle = (size - 1) / 2
    return (points - middle) @ matrix.T + middle + shift


def _at_least(draws: Tensor, least: float) -> Tensor:
    """From uniform in [-1, 1] to uniform in size from `least` to 1, with the same sign."""
    return tf.sign(draws) * least + (1 - least) * draws
