"""Minibatches: frames from disk, augmented, with their targets drawn afresh."""

import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image

from data_tools.contours import LANDMARKS, closed_spline
from data_tools.nn.loop import Batch
from data_tools.ultrasound_records import Frame, UltrasoundRecords
from landmark_net.settings import LandmarkSettings
from landmark_net.targets import contour_targets, landmark_targets

# Section 2: 30 to 70 pixels of 0.169 mm, and 4 to 7 degrees, either way.
SHIFT_MM = (30 * 0.169, 70 * 0.169)
_LEAST_TURN = 4 / 7
_SCALES = (0.88, 1.12)
_OUTLINE_POINTS = 128
_CACHED_OUTLINES = 20_000
_TILES = 8
_NOWHERE = -1e4


def random_motion(
    rng: np.random.Generator, settings: LandmarkSettings, spacing_mm: float
) -> tuple[np.ndarray, np.ndarray] | None:
    """A matrix about the centre and a shift in pixels, or None to leave the frame as it is."""
    shift, turn, scale = np.zeros(2), 0.0, 1.0
    if settings.augmentation == "combined":
        shift = rng.uniform(-1, 1, 2) * SHIFT_MM[1]
        turn, scale = rng.uniform(-1, 1) * settings.turn_deg, rng.uniform(*_SCALES)
    elif (third := rng.integers(3)) == 0:
        return None
    elif third == 1:
        shift = rng.uniform(*SHIFT_MM, 2) * rng.choice([-1, 1], 2)
    else:
        turn = rng.uniform(_LEAST_TURN, 1) * settings.turn_deg * rng.choice([-1, 1])
    cos, sin = np.cos(np.radians(turn)), np.sin(np.radians(turn))
    return scale * np.array([[cos, -sin], [sin, cos]]), shift / spacing_mm


def move(
    image: np.ndarray, points: np.ndarray, matrix: np.ndarray, shift: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    middle, inverse = (len(image) - 1) / 2, np.linalg.inv(matrix)
    # Pillow maps output to input, and measures from the corner of the first pixel.
    offset = middle + 0.5 - inverse @ (middle + 0.5 + shift)
    table = np.column_stack([inverse, offset]).ravel().tolist()
    moved = Image.fromarray(image).transform(
        image.shape, Image.Transform.AFFINE, table, Image.Resampling.BILINEAR
    )
    return np.asarray(moved), (points - middle) @ matrix.T + middle + shift


class LandmarkBatches:
    def __init__(
        self, records: UltrasoundRecords, frames: Sequence[Frame], settings: LandmarkSettings
    ) -> None:
        self.records, self.frames, self.settings = records, frames, settings
        self.canvas = records.canvas
        # A spline moves with its points, so each frame's is found once.
        self._points_then_outline = functools.lru_cache(_CACHED_OUTLINES)(
            lambda frame: np.vstack([frame.points, closed_spline(frame.points, _OUTLINE_POINTS)])
        )

    def __call__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.settings.seed, step])
        chosen = rng.integers(len(self.frames), size=self.settings.batch_size)
        examples = [self._example(self.frames[index], rng) for index in chosen]
        images, points = (np.array(part, np.float32) for part in zip(*examples, strict=True))
        targets = self._draw_targets(points[:, :LANDMARKS], points[:, LANDMARKS:])
        return {"image": images[..., None], **targets}

    def _example(self, frame: Frame, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        image, points = (
            self.records.pixels(frame) / np.float32(255),
            self._points_then_outline(frame),
        )
        motion = random_motion(rng, self.settings, self.canvas.spacing_mm)
        if motion:
            moved_image, moved_points = move(image, points, *motion)
            if self.canvas.contains(moved_points[:LANDMARKS]).all():
                image, points = moved_image, moved_points
            # Combined augmentation leaves no frame unchanged, so it must include faint noise.
            strength = rng.random() if self.settings.augmentation == "combined" else 1.0
            noise = rng.standard_normal(image.shape, np.float32)
            image = image + strength * self.settings.noise * noise
        if rng.random() < self.settings.empty_share:
            return _scrambled(image, rng), points + _NOWHERE
        return image, points

    def _draw_targets(self, points: np.ndarray, outlines: np.ndarray) -> Batch:
        size, sigma = self.canvas.size, self.settings.sigma_mm / self.canvas.spacing_mm
        targets = {"landmarks": landmark_targets(points, size, sigma)}
        if self.settings.variant != "baseline":
            targets["contour"] = contour_targets(outlines, size, sigma)
        return targets


def _scrambled(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The frame's own texture with no shape left in it."""
    count = _TILES * 2 ** rng.integers(3)
    side = len(image) // count
    tiles = image.reshape(count, side, count, side).swapaxes(1, 2).reshape(-1, side, side)
    shuffled = rng.permutation(tiles).reshape(count, count, side, side)
    return shuffled.swapaxes(1, 2).reshape(image.shape)
