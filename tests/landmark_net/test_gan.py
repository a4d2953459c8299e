import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

from landmark_net import losses
from landmark_net.batches import LandmarkBatches
from landmark_net.gan import LandmarkGan
from landmark_net.networks import Detector, Discriminator, UpConv
from landmark_net.settings import LandmarkSettings

RNG = np.random.default_rng(0)


def test_the_papers_architecture():
    detector, discriminator = Detector(LandmarkSettings()), Discriminator(LandmarkSettings(), 512)
    widths = [32, 64, 128, 256, 512]
    assert [layer.channels for layer in detector.layers] == [*widths, *widths[::-1], 8]
    assert [layer.kernel.shape[0] for layer in detector.layers] == [5] * 10 + [1]
    assert [layer.channels for layer in discriminator.encoder] == [*widths, 512]
    assert Detector(LandmarkSettings(variant="baseline", filters=1)).head.channels == 7


def test_the_fast_decoder_layer_is_up_sampling_then_a_convolution():
    layer, x = UpConv(3, 2, normalise=False, name="c"), np.float32(RNG.normal(size=(2, 5, 4, 3)))
    expected = tf.nn.conv2d(keras.layers.UpSampling2D()(x), layer.kernel, 1, "SAME")
    np.testing.assert_allclose(layer(x), expected, atol=1e-5)


def test_equations_one_to_four_against_scipy():
    logits, other = np.float32(RNG.normal(0, 3, (2, 2, 7, 4, 4)))
    targets, p, q = special.softmax(other, axis=1), special.expit(logits), special.expit(other)
    found = [
        losses.landmark_loss(targets, logits),
        losses.contour_loss(q, logits),
        losses.discriminator_loss(logits, other),
        losses.adversarial_loss(other),
    ]
    expected = [
        (targets * special.log_softmax(logits, axis=1)).sum(axis=1),
        q * np.log(p) + (1 - q) * np.log(1 - p),
        np.log(p) + np.log(1 - q),
        np.log(q),
    ]
    np.testing.assert_allclose(found, [-one.mean() for one in expected], rtol=1e-4)


@pytest.mark.parametrize("variant", ["baseline", "multitask", "adversarial"])
def test_equation_five_and_alternating_updates(variant, ultrasound_records, monkeypatch):
    settings = LandmarkSettings(variant=variant, filters=2)
    gan, descents = LandmarkGan(settings, 32), {}
    descend = gan.descend

    def watched(network, loss, tape):
        before = [variable.numpy() for variable in gan.trainable_variables]
        descend(network, loss, tape)
        pairs = zip(gan.trainable_variables, before, strict=True)
        changed = {id(v) for v, old in pairs if not np.array_equal(v.numpy(), old)}
        assert changed and changed <= set(map(id, network.trainable_variables))
        descents[network.name] = float(loss)

    monkeypatch.setattr(LandmarkGan, "descend", staticmethod(watched))
    frames = ultrasound_records.frames(ultrasound_records.patients)
    results = gan.train_step(LandmarkBatches(ultrasound_records, frames, settings)(0))
    assert list(descents) == ["discriminator", "detector"][variant != "adversarial" :]
    assert ("loss/contour" in results) == (variant != "baseline")
    terms = [float(results.get(f"loss/{n}", 0)) for n in ("landmarks", "contour", "adversarial")]
    assert descents["detector"] == pytest.approx(np.dot(terms, [1, 1, 0.02]))


def test_only_a_better_validation_replaces_the_best_weights():
    gan = LandmarkGan(LandmarkSettings(variant="baseline", filters=1), 32)
    for value, error in ((1, 3.0), (2, 2.0), (3, 2.5)):
        gan.detector.head.bias.assign([value] * 7)
        gan.keep_if_best(error, 0.5)
    assert gan.state()["best/detector/head/bias"].numpy().tolist() == [2] * 7


def test_a_ramp_brings_lambda_two_from_nothing_to_the_papers_value():
    gan = LandmarkGan(LandmarkSettings(filters=2, steps=200, adversarial_ramp=0.5), 32)
    for step, weight in ((0, 0), (50, 0.02 / 8), (100, 0.02), (199, 0.02)):
        gan.optimizers["detector"].iterations.assign(step)
        assert float(gan.adversarial_weight()) == pytest.approx(weight)
