import numpy as np
import onnx
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from data_tools import acceleration
from data_tools.acceleration import accelerate, winograd
from data_tools.sweeps import Sweep
from landmark_net import LandmarkDetector
from landmark_net.detection.maps import maps_function
from landmark_net.networks import build_detector
from landmark_net.settings import LandmarkSettings
from tests.helpers import ring_frame


@pytest.fixture(autouse=True)
def on_a_cpu(monkeypatch):
    monkeypatch.setattr(acceleration, "has_gpu", lambda: False)


@given(st.sampled_from([3, 5]), st.sampled_from([1, 2]), st.tuples(*[st.integers(1, 3)] * 4))
def test_it_is_a_convolution_with_the_same_gradients(side, block, sizes):
    (batch, down, across, channels), rng = sizes, np.random.default_rng(sizes)
    x = tf.constant(rng.normal(size=(batch, 4 * down, 4 * across, channels)), "float32")
    kernel = tf.constant(rng.normal(size=(side, side, channels, 8)), "float32")
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([x, kernel])
        plain = tf.nn.conv2d(x, kernel, 1, "SAME")
        both = (
            winograd.convolved(x, kernel, block),
            tf.nn.depth_to_space(plain, 2) if block > 1 else plain,
        )
    np.testing.assert_allclose(*both, atol=1e-3)
    upstream = tf.constant(rng.normal(size=both[1].shape), "float32")
    for source in (x, kernel):
        np.testing.assert_allclose(*(tape.gradient(y, source, upstream) for y in both), atol=1e-3)


@pytest.mark.parametrize(("filters", "size", "plain"), [(32, 512, 2), (8, 128, 11)])
def test_it_takes_the_papers_inner_layers_and_leaves_small_ones(filters, size, plain):
    network = accelerate(build_detector(LandmarkSettings(filters=filters), size))
    graph = maps_function(network, size).get_concrete_function().graph
    assert sum(one.type == "Conv2D" for one in graph.get_operations()) == plain


def test_it_moves_no_trained_landmark_and_stays_out_of_exports(landmark_run, monkeypatch, tmp_path):
    sweep = Sweep(ring_frame(np.random.default_rng(0))[0][None], np.array([0.8, 1]))
    plain = LandmarkDetector(landmark_run).detect(sweep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(winograd, "_LEAST_CHANNELS", 1)
    monkeypatch.setattr(winograd, "_LEAST_MULTIPLICATIONS", 1)
    detector = LandmarkDetector(landmark_run)
    assert plain.status == "ok"
    assert 0 < np.abs(detector.detect(sweep).points - plain.points).max() < 0.001
    detector.export(tmp_path / "exported")
    nodes = onnx.load(tmp_path / "exported/model.onnx").graph.node
    assert sum(node.op_type == "Conv" for node in nodes) == 11
