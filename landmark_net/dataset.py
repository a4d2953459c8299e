"""Minibatches: stored frames, augmented with their points, and frames generated for each batch."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from data_tools.phantoms.anatomy import TRAINING_STREAM
from data_tools.phantoms.ultrasound import training_frame
from data_tools.training import Tensor
from data_tools.training.datasets import by_step, record_reader, step_seeds
from data_tools.ultrasound.canvas import Canvas
from data_tools.ultrasound.contours import (
    LANDMARKS,
    closed_spline,
    landmarks_after_rotation,
    outline_on_rays,
)
from data_tools.ultrasound.records import Frame, UltrasoundRecords
from landmark_net.settings import LandmarkSettings

# Section 2: 30 to 70 pixels of 0.169 mm, and 4 to 7 degrees, either way.
SHIFT_MM = (30 * 0.169, 70 * 0.169)
_LEAST_ROTATION = 4 / 7
_LARGEST_ZOOM = 0.12
_CURVE = (LANDMARKS + 128, 2)  # The landmarks, then their spline.
_TILES = (8, 16, 32)
_NOWHERE = -1e4

# From two seeds to images, their curves, and 1 for each image that is to get noise.
Source = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]


def landmark_dataset(
    records: UltrasoundRecords, frames: Sequence[Frame], settings: LandmarkSettings, start: int = 0
) -> tf.data.Dataset:
    """Endless batches of `image` (B, size, size, 1), `points` (B, 6, 2) and `outline` (B, n, 2)."""
    count = settings.batch_size
    generated = round(settings.generated_share * count)
    outlines = [outline_on_rays(f.points) if f.outline is None else f.outline for f in frames]
    sources = []
    if generated < count:
        sources.append(_stored(records, frames, outlines, settings, count - generated))
    if generated:
        # A phantom's landmarks lie on rays, and would contradict any that were placed otherwise.
        beyond_gland = generated < count and any(one is None for one in outlines)
        sources.append(_generated(records.canvas, settings, generated, beyond_gland))

    def batch_at(step: Tensor) -> dict[str, Tensor]:
        choice, motion, strength, noise, empty = step_seeds((settings.seed, len(frames)), step, 5)
        parts = zip(*(source(choice, motion) for source in sources), strict=True)
        images, points, changed = (tf.concat(part, axis=0) for part in parts)
        deviations = settings.noise * changed
        if settings.augmentation == "combined":
            # No frame is left unchanged, so some must have only faint noise.
            deviations *= tf.random.stateless_uniform((count,), strength)
        images += deviations[:, None, None, None] * tf.random.stateless_normal(images.shape, noise)
        if settings.empty_share:
            images, points = _some_scrambled(images, points, settings.empty_share, empty)
        return {"image": images, "points": points[:, :LANDMARKS], "outline": points[:, LANDMARKS:]}

    return by_step(batch_at, start)


def _stored(
    records: UltrasoundRecords,
    frames: Sequence[Frame],
    outlines: Sequence[np.ndarray | None],
    settings: LandmarkSettings,
    count: int,
) -> Source:
    canvas = records.canvas
    listed = [(frame.patient, frame.record) for frame in frames]
    read = record_reader(records, listed, "image", "uint8", (canvas.size, canvas.size, 1))

    def moved_curves(*batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        curves, kept = [], []
        for index, matrix, shift in zip(*batch, strict=True):
            points = frames[index].points
            if (outline := outlines[index]) is not None:
                # A mask's landmarks lie at fixed angles on screen, so they slide along its edge.
                points = landmarks_after_rotation(outline, np.arctan2(matrix[1, 0], matrix[0, 0]))
            points = move_points(points, matrix, shift, canvas.size)
            # A frame that would lose a landmark stays where it is.
            kept.append(canvas.contains(points).all())
            curves.append(_with_spline(points if kept[-1] else frames[index].points))
        return np.array(curves, np.float32), np.array(kept)

    def source(choice: Tensor, motion: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        chosen = tf.random.stateless_uniform((count,), choice, 0, len(frames), tf.int32)
        matrices, shifts, changed = random_motions(motion, count, settings, canvas.spacing_mm)
        curves, kept = tf.numpy_function(
            moved_curves, [chosen, matrices, shifts], [tf.float32, tf.bool], stateful=False
        )
        kept = tf.ensure_shape(kept, (count,))
        matrices = tf.where(kept[:, None, None], matrices, tf.eye(2))
        shifts = tf.where(kept[:, None], shifts, 0.0)
        images = move_images(tf.cast(read(chosen), tf.float32) / 255, matrices, shifts)
        return images, tf.ensure_shape(curves, (count, *_CURVE)), changed

    return source


def _generated(
    canvas: Canvas, settings: LandmarkSettings, count: int, beyond_gland: bool
) -> Source:
    """Each frame is of a new phantom, so none needs moving."""

    def draw(seed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([TRAINING_STREAM, *seed])
        frames = [training_frame(rng, canvas, beyond_gland) for _ in range(count)]
        images = np.array([pixels for pixels, _ in frames])[..., None] / np.float32(255)
        return images, np.array([_with_spline(points) for _, points in frames], np.float32)

    def source(choice: Tensor, motion: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        images, curves = tf.numpy_function(draw, [choice], [tf.float32] * 2, stateful=False)
        return (
            tf.ensure_shape(images, (count, canvas.size, canvas.size, 1)),
            tf.ensure_shape(curves, (count, *_CURVE)),
            random_motions(motion, count, settings, canvas.spacing_mm)[2],
        )

    return source


def _with_spline(points: np.ndarray | None) -> np.ndarray:
    if points is None:
        return np.full(_CURVE, _NOWHERE)
    return np.vstack([points, closed_spline(points, _CURVE[0] - LANDMARKS)])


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


def move_images(images: Tensor, matrices: Tensor, shifts: Tensor) -> Tensor:
    middle, inverses = (images.shape[1] - 1) / 2, tf.linalg.inv(matrices)
    # TensorFlow maps each output pixel to its place in the input.
    offsets = middle - inverses @ (middle + shifts[..., None])
    affines = tf.reshape(tf.concat([inverses, offsets], axis=2), (-1, 6))
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=tf.pad(affines, [(0, 0), (0, 2)]),
        output_shape=images.shape[1:3],
        fill_value=0.0,
        interpolation="BILINEAR",
    )


def _at_least(draws: Tensor, least: float) -> Tensor:
    """From uniform in [-1, 1] to uniform in size from `least` to 1, with the same sign."""
    return tf.sign(draws) * least + (1 - least) * draws


def _some_scrambled(
    images: Tensor, points: Tensor, share: float, seed: Tensor
) -> tuple[Tensor, Tensor]:
    """A share of the frames have no gland: they are shuffled in tiles, or are pure noise."""
    draws = tf.random.stateless_uniform((images.shape[0],), seed) / share
    # A draw under 1 picks one of the ways to lose the gland. Any other picks the last branch.
    choices = tf.cast(draws * (len(_TILES) + 1), tf.int32)
    frames = []
    for index, image in enumerate(tf.unstack(images)):
        branches = [partial(_scrambled, image, tiles, seed + 1 + index) for tiles in _TILES]
        branches.append(partial(tf.random.stateless_uniform, image.shape, seed + 1 + index))
        frames.append(tf.switch_case(choices[index], [*branches, partial(tf.identity, image)]))
    return tf.stack(frames), tf.where(draws[:, None, None] < 1, _NOWHERE, points)


def _scrambled(image: Tensor, count: int, seed: Tensor) -> Tensor:
    side = image.shape[0] // count
    tiles = tf.transpose(tf.reshape(image, (count, side, count, side)), (0, 2, 1, 3))
    shuffled = tf.random.experimental.stateless_shuffle(tf.reshape(tiles, (-1, side, side)), seed)
    return tf.reshape(tf.transpose(tf.reshape(shuffled, tiles.shape), (0, 2, 1, 3)), image.shape)
