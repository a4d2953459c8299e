import functools
import logging
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from cganmotion import MotionGan
from cganmotion.settings import GanSettings
from data_tools.motion_records import MotionGrids
from data_tools.settings import Execution
from data_tools.training import devices
from data_tools.training.layers import RowBatchNormalization, folded, in_stock_layers
from data_tools.ultrasound.canvas import Canvas
from landmark_net import LandmarkGan
from landmark_net.settings import LandmarkSettings
from tests.helpers import ROOT, TINY_GAN, one_step, with_random_weights

NO_DROPOUT = {"conditioner_dropout": 0, "generator_dropout": 0}


def motion(**changes):
    rng = np.random.default_rng(0)
    batch = {
        "field": np.float32(rng.uniform(-1, 1, (4, 8, 8, 8, 3))),
        "image": np.float32(rng.normal(size=(4, 8, 8, 8, 1))),
    }
    settings = GanSettings(**TINY_GAN | NO_DROPOUT | changes, instance_noise=0.1, image_mm=5)
    return MotionGan(settings, MotionGrids(fov_mm=40)), batch


def landmarks(**changes):
    rng = np.random.default_rng(0)
    points = np.float32(rng.uniform(5, 28, (4, 6, 2)))
    batch = {"image": rng.random((4, 32, 32, 1), np.float32), "points": points, "outline": points}
    return LandmarkGan(LandmarkSettings(filters=2, **changes), Canvas(size=32, spacing_mm=1)), batch


@functools.cache
def compiled(make, xla=False, replicas=1, **changes):
    """With SGD, since Adam would hide a gradient that is wrong by a factor."""
    strategy = devices.mirrored("CPU:0", "CPU:1") if replicas == 2 else tf.distribute.get_strategy()
    with strategy.scope():
        model, batch = make(**changes)
        optimizers = {f"{name}_optimizer": keras.optimizers.SGD(0.01) for name in model.networks}
        if "precision" in changes:
            scaled = keras.optimizers.LossScaleOptimizer
            optimizers = {name: scaled(one, 64.0) for name, one in optimizers.items()}
        model.compile(**optimizers, jit_compile=xla)
    return model, batch


def sgd_step(make, seed=0, **options):
    """From that seed's first weights: the model, its losses, and each network's change."""
    model, batch = compiled(make, **options)
    model.step.assign(0)
    for name, network in make(seed=seed)[0].networks.items():
        model.networks[name].set_weights(network.get_weights())

    def weights():
        each = (network.trainable_weights for network in model.networks.values())
        return [np.concatenate([weight.numpy().ravel() for weight in one]) for one in each]

    before, logs = weights(), one_step(model, batch)
    losses = {name: value for name, value in logs.items() if name.startswith("loss")}
    return model, losses, [after - start for after, start in zip(weights(), before, strict=True)]


def assert_same_step(one, other, of_losses, of_changes):
    assert other[1] == pytest.approx(one[1], rel=of_losses)
    for plain, changed in zip(one[2], other[2], strict=True):
        assert np.linalg.norm(changed - plain) < of_changes * np.linalg.norm(plain)


@pytest.mark.parametrize("shape", [(4, 6, 6, 2), (2, 128, 128, 32)], ids=["rows", "fused"])
def test_batch_normalisation_is_keras_own(shape):
    x, upstream = tf.constant(np.random.default_rng(0).normal(2, 3, (2, *shape)), "float32")
    both = [kind(momentum=0.9) for kind in (RowBatchNormalization, keras.layers.BatchNormalization)]
    for training in (True, True, False):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            outputs = [layer(x, training=training) for layer in both]
        np.testing.assert_allclose(*outputs, atol=1e-4)
        np.testing.assert_allclose(*(tape.gradient(y, x, upstream) for y in outputs), atol=1e-4)


@pytest.mark.parametrize("make", [motion, landmarks])
def test_stock_and_folded_copies_compute_the_same(make):
    rng = np.random.default_rng(0)
    for network in with_random_weights(make()[0]).networks.values():
        inputs = keras.tree.map_structure(
            lambda x: np.float32(rng.normal(size=(3, *x.shape[1:]))), network.input
        )
        stock, (quick, _) = in_stock_layers(network), folded(network)
        assert not any(isinstance(one, keras.layers.BatchNormalization) for one in quick.layers)
        ours = {type(one).__name__ for one in stock.layers if "keras" not in type(one).__module__}
        assert ours <= {"Resizing3D", "MinibatchDiscrimination"}
        for copy in (stock, quick):
            found, expected = (keras.tree.flatten(one(inputs))[0] for one in (copy, network))
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("make", [motion, landmarks])
def test_two_devices_make_the_same_update_as_one(make):
    for seed in (1, 2, 3):
        one, two = sgd_step(make, seed), sgd_step(make, seed, replicas=2)
        assert two[0].distribute_strategy.num_replicas_in_sync == 2
        assert_same_step(one, two, 1e-4, 2e-3)


def test_replicas_draw_their_own_dropout_and_keep_the_same_weights():
    gan, *_ = sgd_step(motion, replicas=2, conditioner_dropout=0.5, average_decay=0.5)
    states = gan.conditioner.get_layer("conv3_dropout").seed_generator.state.value.values
    assert not np.array_equal(*states)
    for weight in gan.weights:
        np.testing.assert_array_equal(*weight.value.values, weight.path)


@pytest.mark.parametrize("make", [motion, landmarks])
def test_xla_makes_the_plain_step(make, monkeypatch):
    def noise(shape, seed):
        return tf.reshape(tf.sin(tf.cast(tf.range(tf.reduce_prod(shape)) % 97, tf.float32)), shape)

    # XLA has its own random generator, so both steps are given the same noise.
    monkeypatch.setattr("data_tools.training.replicas.normal", noise)
    fused = sgd_step(make, xla=True)
    assert fused[0].jit_compile
    assert_same_step(sgd_step(make, xla=False), fused, 1e-4, 2e-3)


@pytest.mark.parametrize("make", [motion, landmarks])
def test_mixed_precision_makes_nearly_the_plain_step_with_float32_weights(make):
    mixed = sgd_step(make, precision="mixed_float16")
    assert_same_step(sgd_step(make), mixed, 0.01, 0.1)
    model = mixed[0]
    model.compile()
    for name, network in model.networks.items():
        assert isinstance(getattr(model, f"{name}_optimizer"), keras.optimizers.LossScaleOptimizer)
        assert network.compute_dtype == "float16"
        assert {weight.dtype for weight in network.weights} == {"float32"}


@pytest.mark.parametrize("make", [motion, landmarks])
def test_the_gradient_norms_are_those_of_the_update(make):
    model, _, changes = sgd_step(make)
    for name, change in zip(model.networks, changes, strict=True):
        norm = float(model.get_metrics_result()[f"gradient_norm/{name}"])
        assert norm == pytest.approx(np.linalg.norm(change) / 0.01, rel=1e-2)


def test_a_driver_that_tensorflow_cannot_use_is_explained(monkeypatch, caplog):
    if tf.config.list_physical_devices("GPU"):
        pytest.skip("TensorFlow has a GPU")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "why_no_gpu", devices.why_no_gpu.__wrapped__)
    monkeypatch.setattr(devices, "log", logging.getLogger("test"))
    for driver in (False, True):
        monkeypatch.setattr(devices, "has_nvidia_driver", lambda driver=driver: driver)
        devices.strategy_for(Execution(), 4)
        assert bool(caplog.text) == driver
    _, *causes, _ = caplog.records[0].message.splitlines()
    assert "cuda" in " ".join(causes).lower()


def test_onnx_runtime_is_told_to_send_no_telemetry():
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    code = "import os, data_tools; assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=ROOT, check=True)
