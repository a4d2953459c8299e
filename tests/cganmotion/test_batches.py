import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cganmotion.augmentation import move_fields, move_images, random_affines
from cganmotion.batches import MotionBatches
from cganmotion.groups import describe, partition, priors
from cganmotion.settings import Augmentation, GanSettings
from data_tools.geometry import Grid
from data_tools.motion_records import sign_group
from data_tools.splits import fold_split


@given(st.integers(0, 2**31))
def test_one_affine_moves_an_analytic_image_and_field_together(seed):
    rng = np.random.default_rng(seed)
    matrices, shifts = random_affines(rng, 1, Augmentation(rotation_deg=20, stretch=0.15))
    slope, gradient = rng.normal(size=3), rng.normal(0, 0.1, (3, 3))
    fine, coarse = Grid.cube([0, 0, 0], 40, 2.0).points(), Grid.cube([0, 0, 0], 16, 5.0).points()
    image = move_images(np.float32(fine @ slope)[None, ..., None], matrices, shifts, 2.0)
    field = move_fields(np.float32(coarse @ gradient + 1)[None], matrices, shifts, 5.0)

    def source(points):
        return (points - shifts[0]) @ np.linalg.inv(matrices[0]).T

    middle, core = (slice(14, 26),) * 3, (slice(5, 11),) * 3
    np.testing.assert_allclose(image[0, ..., 0][middle], source(fine[middle]) @ slope, atol=1e-3)
    ends = (source(coarse[core]) @ (np.eye(3) + gradient) + 1) @ matrices[0].T + shifts[0]
    np.testing.assert_allclose(coarse[core] + field[0][core], ends, atol=1e-3)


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


def test_a_member_reads_only_its_own_group_and_mixes_patients(motion_records, monkeypatch):
    read, fields = [], motion_records.fields
    monkeypatch.setattr(motion_records, "fields", lambda p, i: read.append((p, *i)) or fields(p, i))
    names = motion_records.patients[:5]
    batch = MotionBatches(motion_records, names, [3], GanSettings(batch_size=8), 10, 6.0)(0)
    assert {motion_records.groups[patient][index] for patient, index in read} == {3}
    assert len(read) == 8
    assert len({patient for patient, _ in read}) >= 3 and "case5" not in dict(read)
    assert 0.2 < np.abs(batch["field"]).max() <= 1.1


@given(st.integers(5, 40), st.integers(2, 5), st.integers(0, 99))
def test_folds_hold_each_patient_out_once(count, folds, seed):
    names = [f"p{index:02d}" for index in range(count)]
    splits = [fold_split(names, folds, fold, seed, validation=1) for fold in range(folds)]
    assert sorted(name for split in splits for name in split["test"]) == names
    assert all(sorted(sum(split.values(), [])) == names for split in splits)
