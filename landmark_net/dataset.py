"""Minibatches: stored frames, and frames generated for each batch."""

import functools
from collections.abc import Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from data_tools.phantoms.anatomy import TRAINING_STREAM
from data_tools.phantoms.ultrasound import training_frame
from data_tools.training import Tensor
from data_tools.training.datasets import by_step, record_reader, step_seeds
from data_tools.ultrasound.contours import (
    LANDMARKS,
    closed_spline,
    landmarks_after_rotation,
    outline_on_rays,
)
from data_tools.ultrasound.records import Frame, UltrasoundRecords
from landmark_net.augmentation import move_points, random_motions
from landmark_net.settings import LandmarkSettings

_CURVE = (LANDMARKS + 128, 2)  # The landmarks, then their spline.
_TILES = (8, 16, 32)
_NOWHERE = -1e4


def landmark_dataset(
    records: UltrasoundRecords, frames: Sequence[Frame], settings: LandmarkSettings, start: int = 0
) -> tf.data.Dataset:
    """Endless batches of `image` (B, size, size, 1), `points` (B, 6, 2) and `outline` (B, n, 2).

    They are as stored. The step applies each batch's `augmentation`, on its own device.
    """
    count = settings.batch_size
    generated = round(settings.generated_share * count)
    outlines = [outline_on_rays(f.points) if f.outline is None else f.outline for f in frames]
    # A phantom's landmarks lie on rays, and would contradict any that were placed otherwise.
    beyond_gland = generated < count and any(one is None for one in outlines)
    canvas, stored = records.canvas, count - generated
    size, listed = canvas.size, [(frame.patient, frame.record) for frame in frames]
    read = record_reader(records, listed, "image", "uint8", (size, size, 1))
    curve_of = functools.cache(lambda index: _with_spline(frames[index].points))

    def moved_curves(*batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each stored frame's curve before and after its motion, and whether it may move."""
        curves, kept = [], []
        for index, matrix, shift in zip(*batch, strict=True):
            points = frames[index].points
            if (outline := outlines[index]) is not None:
                # A mask's landmarks lie at fixed angles on screen, so they slide along its edge.
                points = landmarks_after_rotation(outline, np.arctan2(matrix[1, 0], matrix[0, 0]))
            points = move_points(points, matrix, shift, size)
            # A frame that would lose a landmark stays where it is.
            kept.append(canvas.contains(points).all())
            curves.append([curve_of(index), _with_spline(points) if kept[-1] else curve_of(index)])
        return np.array(curves, np.float32), np.array(kept)

    def generate(seed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each frame is of a new phantom, so none needs moving."""
        rng = np.random.default_rng([TRAINING_STREAM, *seed])
        drawn = [training_frame(rng, canvas, beyond_gland) for _ in range(generated)]
        curves = np.array([[_with_spline(points)] * 2 for _, points in drawn], np.float32)
        return np.array([pixels for pixels, _ in drawn])[..., None], curves

    def batch_at(step: Tensor) -> dict[str, Tensor]:
        choice, motion, strength, _, empty = step_seeds((settings.seed, len(frames)), step, 5)
        matrices, shifts, changed = random_motions(motion, count, settings, canvas.spacing_mm)
        change, parts = {"noise": settings.noise * changed}, []
        if settings.augmentation == "combined":
            # No frame is left unchanged, so some must have only faint noise.
            change["noise"] *= tf.random.stateless_uniform((count,), strength)
        if stored:
            chosen = tf.random.stateless_uniform((stored,), choice, 0, len(frames), tf.int32)
            given = [chosen, matrices[:stored], shifts[:stored]]
            curves, kept = tf.numpy_function(moved_curves, given, [tf.float32, tf.bool], False)
            moves = tf.pad(tf.ensure_shape(kept, (stored,)), [(0, generated)])[:, None]
            change["matrix"] = tf.where(moves[:, None], matrices, tf.eye(2))
            change["shift"] = tf.where(moves, shifts, 0.0)
            parts.append((read(chosen), curves))
        if generated:
            parts.append(tf.numpy_function(generate, [choice], [tf.uint8, tf.float32], False))
        pixels, curves = (tf.concat(part, axis=0) for part in zip(*parts, strict=True))
        images = tf.cast(tf.ensure_shape(pixels, (count, size, size, 1)), tf.float32) / 255
        curves = tf.ensure_shape(curves, (count, 2, *_CURVE))
        if settings.empty_share:
            images, curves = _some_scrambled(images, curves, settings.empty_share, empty)
        before, after = (
            {"points": one[:, :LANDMARKS], "outline": one[:, LANDMARKS:]}
            for one in tf.unstack(curves, axis=1)
        )
        return {"image": images, **before, "augmentation": change | after}

    return by_step(batch_at, start)


def _with_spline(points: np.ndarray | None) -> np.ndarray:
    if points is None:
        return np.full(_CURVE, _NOWHERE)
    return np.vstack([points, closed_spline(points, _CURVE[0] - LANDMARKS)])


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
    return tf.stack(frames), tf.where(draws[:, None, None, None] < 1, _NOWHERE, points)


def _scrambled(image: Tensor, count: int, seed: Tensor) -> Tensor:
    side = image.shape[0] // count
    tiles = tf.transpose(tf.reshape(image, (count, side, count, side)), (0, 2, 1, 3))
    shuffled = tf.random.experimental.stateless_shuffle(tf.reshape(tiles, (-1, side, side)), seed)
    return tf.reshape(tf.transpose(tf.reshape(shuffled, tiles.shape), (0, 2, 1, 3)), image.shape)
