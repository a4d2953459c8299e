import numpy as np
import pytest
import tensorflow as tf
from scipy import ndimage

from cganmotion.gan import convolutions, losses
from cganmotion.gan.convolutions import conv3d, deconv3d
from cganmotion.gan.layers import ConcatConv3D, MinibatchDiscrimination, Resizing3D

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def planar_in_training(monkeypatch):
    monkeypatch.setattr(convolutions, "needs_planar_gradients", lambda: True)


def normal(*shape):
    return RNG.normal(size=shape).astype("f")


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(("depth", "outputs"), [(8, 2), (5, 3), (6, 20)])
def test_every_form_of_convolution_is_scipys(planar, depth, outputs):
    x, kernel = normal(2, 3, 4, depth, 2), normal(3, 3, 3, 2, outputs)
    spread = np.zeros((2, 6, 8, 2 * depth, 2), "f")
    spread[:, ::2, ::2, ::2] = x
    found = conv3d(tf.constant(x), kernel, planar)
    found_up = deconv3d(tf.constant(x), kernel.swapaxes(3, 4), planar)
    for o in range(outputs):
        taps = [(x[1, ..., i], spread[1, ..., i], kernel[..., i, o]) for i in range(2)]
        same = sum(ndimage.correlate(a, k, mode="constant") for a, _, k in taps)
        up = sum(ndimage.convolve(b, k, mode="constant", origin=-1) for _, b, k in taps)
        np.testing.assert_allclose(found[1, ..., o], same, atol=1e-4)
        np.testing.assert_allclose(found_up[1, ..., o], up, atol=1e-4)


@pytest.mark.parametrize("operation", [conv3d, deconv3d])
@pytest.mark.parametrize(("inputs", "outputs"), [(2, 5), (5, 2)])
def test_planar_gradients_are_tensorflows_own(operation, inputs, outputs):
    sources = [
        tf.constant(normal(2, 3, 4, 5, inputs)),
        tf.constant(normal(3, 3, 3, *(inputs, outputs)[:: 1 if operation is conv3d else -1])),
    ]
    gradients = []
    for planar in (False, True):
        with tf.GradientTape() as tape:
            tape.watch(sources)
            y = tf.sin(0.1 * operation(*sources, planar))
        gradients.append(tape.gradient(y, sources))
    for native, planar in zip(*gradients, strict=True):
        np.testing.assert_allclose(planar, native, atol=1e-4)


def test_resizing_averages_down_and_interpolates_up_about_the_same_centre():
    x = normal(2, 4, 4, 4, 3)
    blocks = x.reshape(2, 2, 2, 2, 2, 2, 2, 3).mean(axis=(2, 4, 6))
    np.testing.assert_allclose(Resizing3D(2)(x), blocks, atol=1e-6)
    zoomed = ndimage.zoom(x, (1, 2, 2, 2, 1), order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(Resizing3D(8)(x), zoomed, atol=1e-6)


def test_shared_conditioning_equals_concatenation():
    layer = ConcatConv3D(4, 3, padding="same", bias_initializer="ones")
    x, c = normal(4, 4, 4, 4, 3), normal(1, 4, 4, 4, 2)
    found, joined = layer([x, c]), np.concatenate([x, np.repeat(c, 4, axis=0)], axis=-1)
    np.testing.assert_allclose(
        found, tf.nn.conv3d(joined, layer.kernel, [1] * 5, "SAME") + 1, atol=1e-5
    )


def test_minibatch_discrimination_by_hand():
    layer = MinibatchDiscrimination(1, 2)
    layer.build((None, 1))
    layer.kernel.assign([[[1.0, -2.0]]])
    e = np.exp
    expected = [[0, e(-3) + e(-1.5)], [1, e(-3) + e(-1.5)], [0.5, 2 * e(-1.5)]]
    np.testing.assert_allclose(layer(np.float32([[0], [1], [0.5]])), expected, atol=1e-6)


def test_minibatch_discrimination_starts_out_alive():
    closeness = MinibatchDiscrimination(5, 100)(normal(16, 300)).numpy()[:, 300:]
    assert closeness.shape == (16, 5)
    assert closeness.min() > 0.01


def test_equations_one_to_three_by_hand():
    real, fake = np.float32([[0.8], [0.6]]), np.float32([[0.3], [0.1]])
    real_logits, fake_logits = (np.log(p / (1 - p)) for p in (real, fake))
    smoothed = 0.9 * np.log(real) + 0.1 * np.log(1 - real)
    found = [
        losses.generator_loss(fake_logits),
        losses.discriminator_loss(real_logits, fake_logits, 0.9),
        losses.conditioner_loss(real_logits),
        losses.l2_loss(np.float32([[1, 2], [0, 3]]), np.zeros((2, 2), "f"), 0.01),
    ]
    expected = [
        np.log(fake).mean(),
        (smoothed + np.log(1 - fake)).mean(),
        np.log(real).mean(),
        -0.07,
    ]
    np.testing.assert_allclose(found, -0.5 * np.array(expected), rtol=1e-5)
