import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.transform import Rotation

from cganmotion import MotionGan
from cganmotion.extensions.modes import PatientModes
from cganmotion.gan.augmentation import augmented, random_affines
from cganmotion.gan.groups import describe, partition, priors
from cganmotion.settings import Augmentation, GanSettings
from data_tools.geometry import Grid
from data_tools.motion_records import sign_group
from data_tools.training.splits import fold_split


@given(st.integers(0, 2**31))
def test_one_affine_moves_an_analytic_image_and_field_together(seed):
    rng = np.random.default_rng(seed)
    drawn = random_affines([seed, 0], 1, Augmentation(rotation_deg=20, stretch=0.15))
    matrices, shifts = (one.numpy() for one in drawn.values())
    slope, gradient = rng.normal(size=3), rng.normal(0, 0.1, (3, 3))
    fine, coarse = Grid.cube([0, 0, 0], 40, 2.0).points(), Grid.cube([0, 0, 0], 16, 5.0).points()
    batch = {
        "image": np.float32(fine @ slope)[None, ..., None],
        "field": np.float32(coarse @ gradient + 1)[None],
    }
    field, image = augmented(batch | drawn, 80.0)

    def source(points):
        return (points - shifts[0]) @ np.linalg.inv(matrices[0]).T

    middle, core = (slice(14, 26),) * 3, (slice(5, 11),) * 3
    np.testing.assert_allclose(image[0, ..., 0][middle], source(fine[middle]) @ slope, atol=1e-3)
    ends = (source(coarse[core]) @ (np.eye(3) + gradient) + 1) @ matrices[0].T + shifts[0]
    np.testing.assert_allclose(coarse[core] + field[0][core], ends, atol=1e-3)


def test_the_random_affine_fills_its_stated_ranges():
    matrices, shifts = (
        one.numpy() for one in random_affines([0, 0], 2000, Augmentation()).values()
    )
    lengths = np.linalg.norm(matrices, axis=1)
    angles = Rotation.from_matrix(matrices / lengths[:, None]).as_euler("xyz", degrees=True)
    for values, largest in ((shifts, 5), (angles, 5), (lengths - 1, 0.05)):
        ends = [values.min(axis=0), values.max(axis=0)]
        np.testing.assert_allclose(ends, [[-largest] * 3, [largest] * 3], rtol=0.01)


def test_groups_follow_the_signs_of_the_mean_displacement():
    fields = [np.full((2, 2, 2, 3), v) for v in ([-1, -1, -1], [1, -1, -1], [-1, 1, 1])]
    assert [sign_group(field) for field in fields] == [0, 4, 3]


def test_a_tiny_group_joins_its_nearest_and_an_empty_one_is_reported():
    labels = np.repeat([0, 7, 6], [60, 38, 2])
    members = partition(labels, smallest=16)
    assert [(member.index, member.groups) for member in members] == [(0, [0]), (7, [6, 7])]
    assert priors(members).tolist() == [0.6, 0.4]
    assert "joins member7" in describe(members, labels)
    assert describe(members, labels).count("empty") == 5


STILL = {"shift_mm": 0, "rotation_deg": 0, "stretch": 0}


def batches(records, patients, groups, settings, scale_mm, start=0):
    """As the step sees them."""
    gan = MotionGan(settings, records.grids, groups=groups)
    gan.step.assign(start)
    gan.scale_mm.assign(scale_mm)
    for batch in gan.dataset(records, patients):
        yield batch | dict(zip(("field", "image"), gan.augmented(batch, False), strict=True))


def test_a_member_reads_only_its_own_group_and_mixes_patients(motion_records):
    settings, names = GanSettings(batch_size=8, **STILL), motion_records.patients[:5]
    batch = next(batches(motion_records, names, [3], settings, 6.0))
    read = set()
    for field, image in zip(batch["field"].numpy(), batch["image"].numpy(), strict=True):
        ((name, index),) = [
            (name, index)
            for name in motion_records.patients
            for index, stored in enumerate(motion_records.fields(name))
            if np.allclose(6 * field, stored, atol=1e-4)
        ]
        np.testing.assert_allclose(image[..., 0], motion_records.image(name).array, atol=1e-4)
        read.add((name, index))
    assert {motion_records.groups[patient][index] for patient, index in read} == {3}
    assert len(read) == 8
    assert len({patient for patient, _ in read}) >= 3 and "case5" not in dict(read)


def test_each_step_moves_each_image_anew_and_a_batch_depends_on_its_step_alone(motion_records):
    def images(start, **changes):
        dataset = batches(motion_records, ["case0"], [7], GanSettings(**changes), 6.0, start)
        return np.stack([next(dataset)["image"] for _ in range(2)])

    first = images(0)
    np.testing.assert_array_equal(first[1], images(1)[0])
    assert len(np.unique(first.reshape(32, -1), axis=0)) == 32
    assert np.ptp(images(0, **STILL), axis=(0, 1)).max() == pytest.approx(0)


def test_a_mirror_image_joins_the_group_of_its_own_direction_with_its_own_coefficients(
    motion_records, monkeypatch
):
    def pushes(patient, simulations=None):
        """Seven to the right and three to the left, as the records' groups say; 0 on average."""
        x = np.array([1, 2, 3, 4, 5, 6, 7, -8.5, -9.25, -10.25]) * (1 + int(patient[-1]) / 100)
        place = np.exp(-np.square(np.arange(8) - 1 - int(patient[-1])) / 9)
        return np.float32(np.einsum("n,x,yzc->nxyzc", x, place, np.tile([1, 0, 0], (8, 8, 1))))

    PatientModes.fit.cache_clear()
    monkeypatch.setattr(motion_records, "fields", pushes)
    settings = GanSettings(batch_size=60, mirror=True, paired_modes=1, **STILL)
    batch = next(batches(motion_records, motion_records.patients, [3], settings, 1.0))
    monkeypatch.undo()
    PatientModes.fit.cache_clear()
    stored = {
        (name, index, sign): (
            field[::sign] * [sign, 1, 1],
            motion_records.image(name).array[::sign],
        )
        for name in motion_records.patients
        for index, field in enumerate(motion_records.fields(name))
        for sign in (1, -1)
    }
    leftwards = []
    for field, image in zip(batch["field"].numpy(), batch["image"].numpy(), strict=True):
        (key,) = [key for key, one in stored.items() if np.allclose(field, one[0], atol=1e-4)]
        np.testing.assert_allclose(image[..., 0], stored[key][1], atol=1e-4)
        assert sign_group(field) == 3
        leftwards.append(abs(pushes("case0")[key[1]].sum()))
    assert len(set(leftwards)) == 10
    assert abs(stats.spearmanr(leftwards, batch["coefficients"][:, 0]).statistic) > 0.99


@given(st.integers(5, 40), st.integers(2, 5), st.integers(0, 99))
def test_folds_hold_each_patient_out_once(count, folds, seed):
    names = [f"p{index:02d}" for index in range(count)]
    splits = [fold_split(names, folds, fold, seed, validation=1) for fold in range(folds)]
    assert sorted(name for split in splits for name in split["test"]) == names
    assert all(sorted(sum(split.values(), [])) == names for split in splits)
