"""Inference from the copy for ONNX Runtime: without TensorFlow, and never stale."""

import os
import shutil
import subprocess
import sys

import h5py
import numpy as np
import onnx
import pytest
import tensorflow as tf
from PIL import Image

from cganmotion.loading import OnnxModel, load_model
from data_tools.io.files import user_cache
from landmark_net import LandmarkDetector
from tests.helpers import ROOT, flags, ring_frame

PIXELS = np.random.default_rng(0).integers(0, 255, (32, 32), np.uint8)


def imports(command, **values):
    arguments = [sys.executable, "-X", "importtime", ROOT / "bin" / command, *flags(**values)]
    lines = subprocess.run(
        arguments, capture_output=True, text=True, check=True
    ).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_the_first_detection_after_training_needs_no_tensorflow(landmark_run, tmp_path):
    Image.fromarray(ring_frame(np.random.default_rng(0))[0]).save(tmp_path / "a.png")
    values = {"input": tmp_path / "a.png", "spacing_mm": "0.8,1", "output": tmp_path / "p.csv"}
    imported = imports("detect_landmarks", ckpt=landmark_run, **values)
    assert "onnxruntime" in imported and not imported & {"tensorflow", "keras", "matplotlib"}


@pytest.mark.parametrize("name", ["gan_run", "basis_run"])
def test_a_few_samples_need_no_tensorflow_and_are_those_of_keras(
    name, request, patients, motion_records, tmp_path
):
    run, image = request.getfixturevalue(name), motion_records.image("case0")
    frozen = load_model(run, samples=600)
    assert isinstance(frozen, OnnxModel)
    found, expected = (
        np.concatenate(list(m.chunks(image, 600, 3))) for m in (frozen, load_model(run))
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)
    values = {"ckpt": run, "image": patients / "case0/mr.nii.gz", "samples": 2}
    assert "tensorflow" not in imports("sample_motion", **values, output=tmp_path / "u")


def test_the_converters_need_no_tensorflow_and_write_its_bytes(
    patients, ultrasound_records, work, tmp_path
):
    for command, source in (
        ("convert_motion", patients / "case0"),
        ("convert_ultrasound", work / "frames/table.csv"),
    ):
        sizes = {"fov_mm": 40} if command == "convert_motion" else {"size": 32, "spacing_mm": 2}
        assert "tensorflow" not in imports(
            command, input=source, output=tmp_path / command, **sizes
        )
        ours = tmp_path / command / "patient-00000.tfrecord"
        with tf.io.TFRecordWriter(str(tmp_path / "theirs")) as writer:
            for record in tf.data.TFRecordDataset(str(ours)).as_numpy_iterator():
                writer.write(
                    tf.train.Example.FromString(record).SerializeToString(deterministic=True)
                )
        assert ours.read_bytes() == (tmp_path / "theirs").read_bytes()


def test_a_copy_follows_the_weights_and_outlives_damage(landmark_run, tmp_path, monkeypatch):
    before = LandmarkDetector(landmark_run).maps(PIXELS)
    run = shutil.copytree(landmark_run, tmp_path / "run")
    with h5py.File(run / "network/model.weights.h5", "r+") as file:
        names = []
        file.visit(names.append)
        (head,) = (file[n] for n in names if getattr(file[n], "shape", None) == (1, 1, 8, 8))
        head[...] = -head[()]
    changed = LandmarkDetector(run).maps(PIXELS)
    assert np.abs(changed - before).max() > 0.1
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    LandmarkDetector(run)
    (copy,) = (user_cache() / "onnx").iterdir()
    copy.write_bytes(copy.read_bytes()[:999])
    np.testing.assert_array_equal(LandmarkDetector(run).maps(PIXELS), changed)
    (copy,) = (user_cache() / "onnx").iterdir()
    model = bytearray(copy.read_bytes())
    weights = max(onnx.load(copy).graph.initializer, key=lambda one: len(one.raw_data)).raw_data
    copy.write_bytes(model.replace(weights, bytes(len(weights))))  # It still loads.
    np.testing.assert_array_equal(LandmarkDetector(run).maps(PIXELS), changed)
    monkeypatch.setenv("XDG_CACHE_HOME", str(copy))  # No folder can be made there.
    np.testing.assert_array_equal(LandmarkDetector(run).maps(PIXELS), changed)


def test_the_oldest_copies_make_room(landmark_run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (folder := user_cache() / "onnx").mkdir(parents=True)
    for age, name in enumerate(["recent", "old"], 1):
        with (folder / name).open("wb") as sparse:
            sparse.truncate(1_500_000_000)
        os.utime(folder / name, (0, 1e9 / age))
    LandmarkDetector(landmark_run)
    assert len(list(folder.iterdir())) == 2 and (folder / "recent").exists()
