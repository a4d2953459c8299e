import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from cganmotion.gan import MotionGan
from cganmotion.settings import GanSettings
from data_tools.nn.loop import compiled_step, mirrored
from data_tools.nn.updates import Trainer, named_weights
from landmark_net.gan import LandmarkGan
from landmark_net.networks import Conv
from landmark_net.settings import LandmarkSettings
from landmark_net.targets import landmark_targets
from tests.helpers import ROOT, TINY_GAN


def motion(**changes):
    rng = np.random.default_rng(0)
    batch = {
        "field": np.float32(rng.uniform(-1, 1, (4, 8, 8, 8, 3))),
        "image": np.float32(rng.normal(size=(4, 8, 8, 8, 1))),
        "seed": np.int32(rng.integers(99, size=(5, 2))),
    }
    return MotionGan(GanSettings(**TINY_GAN, instance_noise=0.1, **changes), 8), batch


def landmarks(**changes):
    rng = np.random.default_rng(0)
    image, contour = rng.random((2, 4, 64, 64, 1), np.float32)
    targets = landmark_targets(rng.uniform(5, 50, (4, 6, 2)), 64, 2.0)
    batch = {"image": image, "contour": contour, "landmarks": targets}
    return LandmarkGan(LandmarkSettings(filters=2, **changes), 64), batch


def stepped(make, xla="off", **changes):
    model, batch = make(**changes)
    return model, lambda: {k: float(v) for k, v in compiled_step(model, xla)(batch).items()}


def test_batch_normalisation_is_keras_own_in_training_and_when_folded():
    x = np.random.default_rng(0).normal(2, 3, (4, 6, 6, 2)).astype("f")
    ours, stock = (
        Conv(2, 3, normalise=True, name="c"),
        keras.layers.BatchNormalization(momentum=0.9),
    )
    for training in (True, True, False):
        expected = stock(tf.nn.conv2d(x, ours.kernel, 1, "SAME"), training=training)
        np.testing.assert_allclose(ours(x, training=training), expected, atol=1e-4)


@pytest.mark.parametrize("make", [motion, landmarks])
def test_two_devices_make_the_same_update_as_one(make, monkeypatch):
    # Adam would hide a gradient that is wrong by a factor.
    register = Trainer.register
    monkeypatch.setattr(
        Trainer, "register", lambda m, n, _: register(m, n, keras.optimizers.SGD(0.1))
    )

    def largest_difference(seed):
        one, step_one = stepped(make, seed=seed)
        with mirrored("CPU:0", "CPU:1").scope():
            two, step_two = stepped(make, seed=seed)
        assert two.distribute_strategy.num_replicas_in_sync == 2
        assert step_two() == pytest.approx(step_one(), rel=1e-3)
        return max(
            np.abs(named_weights(two.networks[network])[name].numpy() - weight.numpy()).max()
            for network in one.networks
            for name, weight in named_weights(one.networks[network]).items()
        )

    # Rounding can tip a relu or a max pool, which changes a gradient. A fault shows on any seed.
    assert any(largest_difference(seed) < 2e-5 for seed in (1, 2, 3))


@pytest.mark.parametrize("make", [motion, landmarks])
def test_the_step_compiles_under_xla(make):
    model, step = stepped(make, xla="on")
    assert np.isfinite(list(step().values())).all()
    assert [int(one.iterations) for one in model.optimizers.values()] == [1] * len(model.networks)


@pytest.mark.parametrize("make", [motion, landmarks])
def test_mixed_precision_scales_each_loss_and_keeps_float32_weights(make):
    model, step = stepped(make, precision="mixed_float16")
    assert np.isfinite(list(step().values())).all()
    for name, network in model.networks.items():
        assert isinstance(model.optimizers[name], keras.optimizers.LossScaleOptimizer)
        assert network.compute_dtype == "float16"
        assert {weight.dtype for weight in network.weights} == {"float32"}


def test_onnx_runtime_is_told_to_send_no_telemetry():
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    code = "import os, data_tools; assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=ROOT, check=True)
