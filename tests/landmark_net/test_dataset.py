from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from data_tools.geometry import fill
from data_tools.ultrasound.canvas import Canvas
from data_tools.ultrasound.contours import RAYS, closed_spline, landmarks_of_mask
from data_tools.ultrasound.conversion import convert_ultrasound
from landmark_net.augmentation import augmented
from landmark_net.dataset import landmark_dataset
from landmark_net.settings import LandmarkSettings
from tests.helpers import point_cells, write_table

ROTATED = LandmarkSettings(turn_deg=25, noise=0, augmentation="combined", batch_size=12)


def first_batch(records, settings, start=0):
    batch = next(iter(landmark_dataset(records, records.frames(["p"]), settings, start)))
    batch = augmented(batch, [start, 0])
    return batch["image"].numpy()[..., 0], batch["points"].numpy()


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """One flat oval: from its mask, from that mask's points, and from points on its anatomy."""
    folder = tmp_path_factory.mktemp("oval")
    points = 127.5 + RAYS * np.tile([32, 55, 55], 2)[:, None]
    mask = fill(closed_spline(points), (256, 256))
    Image.fromarray(np.uint8(255 * mask)).save(folder / "a.png")
    annotations = {
        "mask": {"mask": "a.png"},
        "rays": point_cells(points),
        "anatomy": point_cells(127.5 + RAYS * [60, 32]),
    }
    row = {"patient": "p", "image": "a.png", "spacing_mm": 0.4}
    return {
        name: convert_ultrasound(
            write_table(folder / f"{name}.csv", [row | cells]),
            folder / name,
            Canvas(size=128, spacing_mm=0.8),
        )
        for name, cells in annotations.items()
    }


@pytest.mark.parametrize("name", ["mask", "rays"])
def test_rotation_relabels_points_that_came_from_a_mask(records, name):
    for image, points in zip(*first_batch(records[name], ROTATED), strict=True):
        np.testing.assert_allclose(points, landmarks_of_mask(image > 0.5), atol=0.6)
        assert points[0, 0] == pytest.approx(points[3, 0], abs=0.1)


def test_a_batch_shows_its_points_on_its_image_before_the_step_moves_both(records):
    batch = next(iter(landmark_dataset(records["mask"], records["mask"].frames(["p"]), ROTATED)))
    for image, points in zip(batch["image"].numpy()[..., 0], batch["points"], strict=True):
        np.testing.assert_allclose(points, landmarks_of_mask(image > 0.5), atol=0.6)


def test_points_on_anatomy_turn_with_it(records):
    _, points = first_batch(records["anatomy"], ROTATED)
    lengths = np.linalg.norm(points - points.mean(axis=1, keepdims=True), axis=-1)
    np.testing.assert_allclose(lengths[:, 1] / lengths[:, 0], np.hypot(0.866 * 60, 16) / 32, 1e-3)
    assert np.abs(points[:, 0, 0] - points[:, 3, 0]).max() > 5


def test_generated_frames_are_new_at_each_step_and_the_same_on_resuming(records):
    settings = replace(ROTATED, generated_share=1)
    batches = landmark_dataset(records["mask"], records["mask"].frames(["p"]), settings).take(2)
    first, second = (batch["image"].numpy()[..., 0] for batch in batches)
    assert len({image.tobytes() for image in [*first, *second]}) == 24
    np.testing.assert_array_equal(first_batch(records["mask"], settings, start=1)[0], second)


def test_generated_glands_never_contradict_points_on_anatomy(records):
    settings = replace(ROTATED, generated_share=0.75)
    labelled = {
        name: int((first_batch(records[name], settings)[1][:, 0, 0] > 0).sum())
        for name in ("mask", "anatomy")
    }
    assert labelled["anatomy"] == 3 and labelled["mask"] > 6
