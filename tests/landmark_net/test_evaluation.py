import json
import shutil

import numpy as np
import pytest

from data_tools.contours import RAYS
from data_tools.runs import Run
from data_tools.ultrasound_records import Frame
from landmark_net import metrics
from landmark_net.batches import LandmarkBatches
from landmark_net.commands import train_landmarks
from landmark_net.commands.eval_landmarks import main
from tests.helpers import assert_same_checkpoint, flags, read_rows, refusal


def test_dice_and_contour_distance_of_circles():
    assert metrics.dice(20 * RAYS, 10 * RAYS) == pytest.approx(2 * 100 / 500, abs=0.002)
    lens = 2 * 400 * np.arccos(0.25) - 5 * np.sqrt(1600 - 100)
    assert metrics.dice(20 * RAYS, 20 * RAYS + [10, 0]) == pytest.approx(
        lens / 400 / np.pi, abs=0.003
    )
    assert metrics.contour_distance(20 * RAYS, 17 * RAYS) == pytest.approx(3, abs=0.02)


def test_overall_rows_are_means_of_the_six_and_not_pooled():
    summary = metrics.summarise_errors(np.arange(6.0) + [[0], [1]])
    assert (summary["mean_mm"], summary["sd_mm"], summary["p80_mm"]) == pytest.approx((3, 0.5, 3.3))
    assert summary["within_2_mm"] == pytest.approx(5 / 12)


def test_noise_is_the_movement_between_successive_frames_of_one_sweep():
    listed = [("a", 0, 0), ("a", 1, 2), ("a", 3, 50), ("b", 2, 90), (None, 0, 7), (None, 1, 70)]
    frames = [Frame("p", 0, "", n, sweep, "", RAYS + [x, 0]) for sweep, n, x in listed]
    np.testing.assert_allclose(metrics.annotation_noise(frames, 0.5), np.ones((1, 6)))


def test_a_trained_detector_beats_the_mean_shape_on_test_patients(landmark_run, capsys):
    assert main(flags(ckpt=landmark_run)) == 0
    assert "Landmark 6, 80th percentile" in capsys.readouterr().out
    report = json.loads((landmark_run / "evaluation" / "metrics.json").read_text())
    assert report["patients"] == Run.open(landmark_run, "landmarks").split["test"]
    assert list(report["models"]) == ["Noise", "Mean shape", "Multitask"]
    ours, mean_shape = report["models"]["Multitask"], report["models"]["Mean shape"]
    assert ours["mean_mm"] < 1.5 < 2.5 < mean_shape["mean_mm"]
    assert ours["dice"] > 0.94 > mean_shape["dice"]
    assert len(read_rows(landmark_run / "evaluation" / "frames.csv")) == 2 * report["frames"]


def test_runs_in_one_table_must_share_a_split(landmark_run, tmp_path, capsys):
    other = shutil.copytree(landmark_run, tmp_path / "other")
    run = json.loads((other / "run.json").read_text())
    run["split"]["train"] += run["split"]["test"]
    (other / "run.json").write_text(json.dumps(run))
    assert "share a split" in refusal(main, capsys, ckpt=f"{landmark_run},{other}")


def test_an_interrupted_run_ends_as_an_unbroken_one(ultrasound_records, tmp_path, monkeypatch):
    values = {"data": ultrasound_records.folder, "filters": 1, "steps": 6, "validate_every": 2}
    values |= {"checkpoint_every": 3}
    read = LandmarkBatches.__call__

    def interrupted(batches, step):
        if step == 4:
            raise KeyboardInterrupt
        return read(batches, step)

    with monkeypatch.context() as patch:
        patch.setattr(LandmarkBatches, "__call__", interrupted)
        assert train_landmarks.main(flags(**values, run_dir=tmp_path / "a")) == 130
    for name in "ab":
        assert train_landmarks.main(flags(**values, run_dir=tmp_path / name)) == 0
    assert_same_checkpoint(*(tmp_path / name / "network" / "checkpoint.npz" for name in "ab"))
