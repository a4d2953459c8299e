import functools
import logging
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

from data_tools import acceleration
from data_tools.settings import Execution
from data_tools.training import devices
from tests.helpers import ROOT, one_step
from tests.models import landmarks, motion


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


def flat_weights(model):
    each = (network.trainable_weights for network in model.networks.values())
    return [np.concatenate([weight.numpy().ravel() for weight in one]) for one in each]


def sgd_step(make, seed=0, moved=True, **options):
    """From that seed's first weights: the model, its losses, and each network's change."""
    model, batch = compiled(make, **options)
    batch = {key: batch[key] for key in batch if moved or key not in ("matrix", "shift_mm")}
    model.step.assign(0)
    for name, network in make(seed=seed)[0].networks.items():
        model.networks[name].set_weights(network.get_weights())
    before, logs = flat_weights(model), one_step(model, batch)
    losses = {name: value for name, value in logs.items() if name.startswith("loss")}
    return (
        model,
        losses,
        [after - start for after, start in zip(flat_weights(model), before, strict=True)],
    )


def assert_same_step(one, other, of_losses, of_changes):
    assert other[1] == pytest.approx(one[1], rel=of_losses)
    for plain, changed in zip(one[2], other[2], strict=True):
        assert np.linalg.norm(changed - plain) < of_changes * np.linalg.norm(plain)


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


@pytest.fixture(params=["motion", "landmarks"])
def as_on_a_gpu(request, monkeypatch):
    """Makes the paper's model in stock layers, with its dropout, noise and augmentation."""
    monkeypatch.setattr(acceleration, "has_gpu", lambda: True)
    papers = {"conditioner_dropout": 0.5, "generator_dropout": 0.5, "instance_noise": 0}
    return functools.partial(motion, **papers) if request.param == "motion" else landmarks


def test_the_step_as_shipped_runs_under_xla_and_agrees_with_the_plain_one(as_on_a_gpu, monkeypatch):
    model, batch = as_on_a_gpu()
    model.compile(jit_compile=True)
    assert np.isfinite(model.train_on_batch(batch)).all()

    # XLA makes other floats of the same random bits, so to compare, both draw integers.
    def uniform(shape, seed):
        drawn = tf.random.stateless_uniform(shape, seed, 1, 2**20, tf.int32, alg="philox")
        return tf.cast(drawn, tf.float32) / 2**20

    def dropout(x, rate, seed, **_):
        return tf.where(uniform(tf.shape(x), seed) < rate, 0.0, x / (1 - rate))

    def normal(shape, seed, **_):
        return tf.math.ndtri(uniform(shape, seed))

    monkeypatch.setattr(tf.nn.experimental, "stateless_dropout", dropout)
    monkeypatch.setattr(tf.random, "stateless_normal", normal)
    steps = []
    for xla in (False, True):
        model, batch = as_on_a_gpu()
        model.compile(jit_compile=xla)
        assert model.jit_compile == xla and isinstance(
            model.discriminator_optimizer, keras.optimizers.Adam
        )
        before = flat_weights(model)
        logs = [model.train_on_batch(batch, return_dict=True) for _ in range(2)][-1]
        steps.append(
            (model, logs, [a - b for a, b in zip(flat_weights(model), before, strict=True)])
        )
    assert_same_step(*steps, 1e-3, 0.02)


def test_every_operation_of_the_step_has_a_gpu_kernel(as_on_a_gpu):
    if not tf.test.is_built_with_cuda():
        pytest.skip("This TensorFlow lists no GPU kernels")
    model, batch = as_on_a_gpu()
    model.compile()
    step = tf.function(model.train_step, autograph=False).get_concrete_function(batch)
    graph = step.graph.as_graph_def()
    nodes = [*graph.node, *(node for one in graph.library.function for node in one.node_def)]
    kinds = {node.op for node in nodes}
    assert {"GatherV2", "StatelessRandomNormalV2"} < kinds and kinds & {"Conv2D", "Conv3D"}
    for kind in kinds:
        devices = {kernel.device_type for kernel in get_registered_kernels_for_op(kind).kernel}
        assert devices & {"GPU", "DEFAULT"}, kind


@pytest.mark.parametrize("make", [motion, landmarks])
def test_mixed_precision_makes_nearly_the_plain_step_with_float32_weights(make, monkeypatch):
    # So that every weight takes part.
    monkeypatch.setattr("cganmotion.gan.model.start_unconditioned", lambda _: None)
    mixed = sgd_step(make, moved=False, precision="mixed_float16")
    assert_same_step(sgd_step(make, moved=False), mixed, 0.01, 0.1)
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
