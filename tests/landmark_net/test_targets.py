import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from data_tools.sweeps import Sweep
from data_tools.ultrasound.canvas import Canvas
from data_tools.ultrasound.contours import RAYS, closed_spline
from landmark_net import targets as drawn
from landmark_net.augmentation import augmented, move_points, random_motions
from landmark_net.dataset import landmark_dataset
from landmark_net.detection.decoding import find_peaks
from landmark_net.settings import LandmarkSettings

seeds = st.integers(0, 2**31)


def landmark_targets(*arguments):
    """With the classes first."""
    return np.moveaxis(drawn.landmark_targets(*arguments).numpy(), -1, 1)


def test_a_lone_landmark_shares_each_pixel_with_the_background():
    points = 48 + 36 * RAYS
    targets = landmark_targets(points[None], 96, 2.0)[0]
    y, x = np.indices((96, 96))
    gaussians = np.array([np.exp(-((x - a) ** 2 + (y - b) ** 2) / 8) for a, b in points])
    np.testing.assert_allclose(targets, [*gaussians, 1 - gaussians.sum(axis=0)], atol=1e-5)


def test_overlapping_gaussians_sum_to_one_and_keep_their_peaks():
    points = np.rint(16 + 3 * RAYS).astype(int)
    targets = landmark_targets(points[None], 32, 3.0)[0]
    np.testing.assert_allclose(targets.sum(axis=0), 1, atol=1e-5)
    np.testing.assert_allclose(targets[range(6), points[:, 1], points[:, 0]], 1, atol=1e-5)
    assert targets.min() >= 0


@given(seeds)
def test_original_pixels_to_targets_and_back_within_a_tenth_of_a_pixel(seed):
    rng, canvas = np.random.default_rng(seed), Canvas(size=128, spacing_mm=0.676)
    size, spacing = rng.integers(300, 700, 2), rng.uniform(0.08, 0.4, 2)
    sweep = Sweep(np.zeros((1, *size[::-1])), spacing)
    points = size / 2 + (rng.uniform(3, 30) * RAYS + rng.uniform(-1, 1, (6, 2))) / spacing
    maps = landmark_targets(canvas.from_pixels(sweep, points)[None], 128, 2.5)[0]
    found, _ = find_peaks(np.moveaxis(maps, 0, -1), 2.5)
    np.testing.assert_allclose(canvas.to_pixels(sweep, found), points, atol=0.1)


def test_a_peak_at_the_edge_is_found():
    points = 15.5 + 15.2 * RAYS
    found, _ = find_peaks(np.moveaxis(landmark_targets(points[None], 32, 2.0)[0], 0, -1), 2.0)
    np.testing.assert_allclose(found, points, atol=0.01)


def test_the_contour_is_a_blurred_closed_curve_through_the_points():
    contour = drawn.contour_targets(closed_spline([30, 34] + 20 * RAYS)[None], 64, 2.0)[0, ..., 0]
    y, x = np.indices((64, 64))
    np.testing.assert_allclose(
        contour, np.exp(-((np.hypot(x - 30, y - 34) - 20) ** 2) / 8), atol=0.06
    )


@given(seeds)
def test_augmentation_moves_image_and_points_together(seed):
    y, x = np.indices((96, 96))
    spot = np.float32(np.exp(-((x - 60.3) ** 2 + (y - 35.6) ** 2) / 12))
    *motion, _ = random_motions([seed, 0], 1, LandmarkSettings(augmentation="combined"), 0.676)
    change = {
        "matrix": motion[0],
        "shift": motion[1],
        "noise": tf.zeros(1),
        "points": 0,
        "outline": 0,
    }
    batch = {"image": spot[None, ..., None], "augmentation": change}
    image = augmented(batch, tf.constant([0, 0]))["image"].numpy()[0, ..., 0]
    point = move_points(np.array([60.3, 35.6]), *(one[0].numpy() for one in motion), 96)
    np.testing.assert_allclose(ndimage.center_of_mass(image)[::-1], point, atol=0.02)


def test_the_papers_augmentation_triples_the_data():
    matrices, shifts, changed = map(
        np.array, random_motions([0, 0], 900, LandmarkSettings(), 0.169)
    )
    angles = np.degrees(np.arcsin(matrices[:, 1, 0]))
    assert np.array_equal(changed, shifts.any(axis=1) + (angles != 0))
    assert not (shifts.any(axis=1) & (angles != 0)).any()
    for values, ends in ((shifts[shifts.any(axis=1)], (30, 70)), (angles[angles != 0], (4, 7))):
        assert len(values) == pytest.approx(300, abs=45)
        assert (np.abs(values).min(), values.max(), -values.min()) == pytest.approx(
            (*ends, ends[1]), rel=0.02
        )


def test_moved_frames_get_noise_of_five_hundredths_and_the_rest_stay_as_they_are(
    ultrasound_records,
):
    frame = ultrasound_records.frames(["p0"])[0]
    batches = (
        next(
            iter(
                landmark_dataset(
                    ultrasound_records, [frame], LandmarkSettings(batch_size=60, **one)
                )
            )
        )
        for one in ({}, {"noise": 0})
    )
    noisy, clean = (augmented(one, tf.constant([0, 0]))["image"].numpy()[..., 0] for one in batches)
    deviations = (noisy - clean).std(axis=(1, 2))
    still = deviations == 0
    assert 10 < still.sum() < 30 and deviations[~still] == pytest.approx(0.05, rel=0.1)
    assert np.abs(noisy[still] - ultrasound_records.pixels(frame) / 255).max() < 1e-5
