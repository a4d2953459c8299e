"""The baseline: the same landmark networks from stock Keras layers."""

import keras
import tensorflow as tf
from keras import layers, ops

from benchmarks.stock_weights import copy_weights
from data_tools.nn import Tensor
from data_tools.nn.layers import MOMENTUM
from landmark_net import losses
from landmark_net.gan import LandmarkGan
from landmark_net.networks import CLASSES, DISCRIMINATOR_POOLING, Detector


def _block(x: Tensor, ours: keras.Layer) -> Tensor:
    x = layers.Conv2D(ours.channels, 5, padding="same", use_bias=False, name=ours.name)(x)
    x = layers.BatchNormalization(momentum=MOMENTUM, name=f"{ours.name}_norm")(x)
    return layers.ReLU()(x)


def stock_detector(ours: Detector, size: int) -> keras.Model:
    image = x = keras.Input((size, size, 1))
    for layer in ours.encoder:
        x = layers.MaxPooling2D()(_block(x, layer))
    for layer in ours.decoder:
        x = _block(layers.UpSampling2D()(x), layer)
    stock = keras.Model(image, layers.Conv2D(ours.head.channels, 1, name="head")(x))
    copy_weights(ours, stock)
    return stock


def with_probabilities(detector: keras.Model) -> keras.Model:
    logits = detector.output
    maps = [ops.softmax(logits[..., :CLASSES]), ops.sigmoid(logits[..., CLASSES:])]
    return keras.Model(detector.input, ops.concatenate(maps, axis=-1))


def stock_step(gan: LandmarkGan, size: int) -> Tensor:
    settings, ours = gan.settings, gan.networks["discriminator"]
    pair = x = keras.Input((size, size, 2))
    for layer, factor in zip(ours.encoder, DISCRIMINATOR_POOLING, strict=False):
        x = layers.MaxPooling2D(factor, padding="same")(_block(x, layer))
    d = keras.Model(pair, layers.GlobalAveragePooling2D()(layers.Conv2D(1, 1, name="head")(x)))
    copy_weights(ours, d)
    s = stock_detector(gan.detector, size)
    d_adam = keras.optimizers.Adam(settings.discriminator_rate, 0.5)
    s_adam = keras.optimizers.Adam(settings.learning_rate)

    @tf.function
    def step(batch: dict[str, Tensor]) -> dict[str, Tensor]:
        def verdict(contour: Tensor) -> Tensor:
            return d(ops.concatenate([batch["image"], contour], axis=-1), training=True)

        with tf.GradientTape() as tape:
            classes, contour = ops.split(s(batch["image"], training=True), [CLASSES], axis=-1)
            fake = ops.sigmoid(contour)
            with tape.stop_recording():
                with tf.GradientTape() as inner:
                    d_loss = losses.discriminator_loss(verdict(batch["contour"]), verdict(fake))
                d_adam.apply(inner.gradient(d_loss, d.trainable_variables), d.trainable_variables)
            targets = ops.moveaxis(batch["landmarks"], 1, -1)
            lm = ops.mean(ops.categorical_crossentropy(targets, classes, from_logits=True))
            cnt = ops.mean(ops.binary_crossentropy(batch["contour"], contour, from_logits=True))
            adversarial = losses.adversarial_loss(verdict(fake))
            total = lm + cnt + settings.adversarial_weight * adversarial
        s_adam.apply(tape.gradient(total, s.trainable_variables), s.trainable_variables)
        return {
            "loss/landmarks": lm,
            "loss/contour": cnt,
            "loss/discriminator": d_loss,
            "loss/adversarial": adversarial,
        }

    return step
