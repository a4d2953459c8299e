"""Runs and records of release 0.1.0, with what that release computed from them."""

import json
import shutil

import h5py
import numpy as np
import pytest

from cganmotion import MotionGan
from cganmotion.commands import eval_cgan, sample_motion, train_basis, train_cgan
from cganmotion.runs import GanRun
from data_tools.training.checkpoints import CHECKPOINT, load_weights, saved_step
from data_tools.ultrasound.contours import POINT_COLUMNS
from landmark_net.commands import detect_landmarks, eval_landmarks, train_landmarks
from tests.helpers import flags, read_rows


@pytest.fixture
def v1(outside_data, tmp_path):
    folder = shutil.copytree(
        outside_data / "released/v1", tmp_path / "v1", copy_function=shutil.copyfile
    )
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o755)
    return folder


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_they_give_the_same_results_and_are_never_written_to(v1, tmp_path):
    before = listing(v1)
    for name in ("ensemble", "basis"):
        output = tmp_path / f"{name}.h5"
        sampling = flags(ckpt=v1 / name, image=v1 / "mr.nii.gz", samples=6, seed=0, output=output)
        assert sample_motion.main(sampling) == 0
        with h5py.File(output) as found, h5py.File(v1 / f"expected/{name}.h5") as expected:
            np.testing.assert_allclose(found["displacement"], expected["displacement"], atol=1e-4)
        scoring = flags(
            ckpt=v1 / name, data=v1 / "motion_records", samples=5, output=tmp_path / name
        )
        assert eval_cgan.main(scoring) == 0
    output = tmp_path / "points.csv"
    checkpoint = v1 / "landmarks/network/checkpoint.npz"
    assert (
        detect_landmarks.main(flags(ckpt=checkpoint, input=v1 / "sweep.nii.gz", output=output)) == 0
    )
    for found, expected in zip(
        read_rows(output), read_rows(v1 / "expected/points.csv"), strict=True
    ):
        assert found["status"] == expected["status"]
        for column in POINT_COLUMNS:
            assert float(found[column]) == pytest.approx(float(expected[column]), abs=0.01)
    scoring = flags(ckpt=v1 / "landmarks", data=v1 / "ultrasound_records", output=tmp_path / "e")
    assert eval_landmarks.main(scoring) == 0
    assert listing(v1) == before


def test_each_of_adams_moments_goes_to_its_own_weight(v1):
    run = GanRun.open(v1 / "ensemble")
    gan = MotionGan(run.settings, run.grids)
    gan.compile()
    load_weights(gan, run.folder / "member2" / CHECKPOINT)
    moments = {one.name: one.numpy() for one in gan.generator_optimizer.variables}
    with np.load(run.folder / "member2/checkpoint.npz") as old:
        # Version 1 listed the projection's two weights, then deconv0's kernel, bias and gamma.
        for name, index in (("deconv0_norm_beta_momentum", 8), ("deconv0_norm_gamma_velocity", 11)):
            np.testing.assert_array_equal(moments[name], old[f"optimizer/generator/{index}"])
    assert int(gan.generator_optimizer.iterations) == int(gan.step.numpy()) == 30


@pytest.mark.parametrize(
    ("command", "name", "job", "records"),
    [
        (train_cgan, "ensemble", "member3", "motion_records"),
        (train_basis, "basis", "network", "motion_records"),
        (train_landmarks, "landmarks", "network", "ultrasound_records"),
    ],
)
def test_they_resume(v1, command, name, job, records):
    path = v1 / name / job / "checkpoint.npz"
    with np.load(path) as old:
        arrays = dict(old)
    np.savez(path, **arrays | {"step": arrays["step"] - 2})
    settings = json.loads((v1 / name / "run.json").read_text())["settings"]
    given = {flag: value for flag, value in settings.items() if value is not None}
    assert command.main(flags(**given, data=v1 / records, run_dir=v1 / name)) == 0
    assert (path.parent / CHECKPOINT).exists() and saved_step(path.parent) == settings["steps"]
    evaluate = eval_landmarks if name == "landmarks" else eval_cgan
    assert evaluate.main(flags(ckpt=v1 / name)) == 0
