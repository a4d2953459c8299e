"""The baseline: the same motion GAN from stock Keras layers, with a textbook training step."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks.stock_weights import copy_weights
from cganmotion import losses
from cganmotion.convolutions import resize3d
from cganmotion.gan import MotionGan, Sampler
from cganmotion.layers import MinibatchDiscrimination
from cganmotion.networks import LEAKY_SLOPE, level_sizes
from data_tools.nn import Tensor
from data_tools.nn.layers import MOMENTUM


def _conv(x: Tensor, ours: keras.Layer, up: bool = False) -> Tensor:
    kind = layers.Conv3DTranspose if up else layers.Conv3D
    options = {"padding": "same", "use_bias": not ours.normalise, "name": ours.name}
    x = kind(ours.channels, 3, strides=1 + up, **options)(x)
    if ours.normalise:
        x = layers.BatchNormalization(momentum=MOMENTUM, name=f"{ours.name}_norm")(x)
    return x


def _resized(x: Tensor, size: int) -> Tensor:
    """Keras pools by whole factors, and has no other way to resize a volume."""
    if x.shape[1] == size:
        return x
    if x.shape[1] % size == 0:
        return layers.AveragePooling3D(x.shape[1] // size)(x)
    return layers.Lambda(lambda y: resize3d(y, size), (size, size, size, x.shape[-1]))(x)


def stock_sampler(ours: Sampler, image_size: int, rate: float) -> tuple[keras.Model, keras.Model]:
    conditioner, generator = ours.conditioner, ours.generator
    assert conditioner is not None
    image = keras.Input((image_size,) * 3 + (1,))
    x = layers.ReLU()(_conv(image, conditioner.first))
    x = layers.MaxPooling3D()(layers.ReLU()(_conv(x, conditioner.second)))
    x = layers.Dropout(rate)(layers.ReLU()(_conv(x, conditioner.third)))
    stock_c = keras.Model(image, [_resized(x, size) for size in conditioner.sizes])

    noise = keras.Input((generator.projection.kernel.shape[0],))
    features = [keras.Input(one.shape[1:]) for one in stock_c.outputs]
    x = layers.Dense(generator.projection.units, "tanh", name="projection")(noise)
    x = layers.Reshape(generator.start_shape)(layers.Dropout(generator.rate)(x))
    for level in (2, 1, 0):
        x = layers.ReLU()(_conv(x, generator.deconvs[level], up=True))
        x = layers.Concatenate()(
            [x if level else layers.Dropout(generator.rate)(x), features[level]]
        )
        x = layers.Activation("relu" if level else "tanh")(_conv(x, generator.convs[level]))
    stock_g = keras.Model([noise, *features], x)
    copy_weights(conditioner, stock_c)
    copy_weights(generator, stock_g)
    return stock_c, stock_g


def stock_discriminator(gan: MotionGan, size: int, channels: int) -> keras.Model:
    ours, leaky = gan.discriminator, layers.LeakyReLU(LEAKY_SLOPE)
    field, sizes = keras.Input((size, size, size, 3)), level_sizes(size)
    features = [keras.Input((n, n, n, channels)) for n in sizes]
    x, shortcuts = field, []
    for level, n in enumerate(sizes):
        x = leaky(_conv(layers.Concatenate()([_resized(x, n), features[level]]), ours.downs[level]))
        shortcuts.append(x)
    for level in (2, 1, 0):
        x = x if level == 2 else leaky(_conv(x, ours.deconvs[level], up=True))
        x = leaky(_conv(x, ours.ups[level]) + shortcuts[level])
    x = layers.Flatten()(_resized(x, sizes[2]))
    x = leaky(layers.Dense(ours.projection.units, name="projection")(x))
    inputs, kernels, dimensions = ours.minibatch.kernel.shape
    x = MinibatchDiscrimination(inputs, kernels, dimensions, "minibatch")(x)
    stock = keras.Model([field, *features], layers.Dense(1, name="logit")(x))
    copy_weights(ours, stock)
    return stock


def stock_step(gan: MotionGan, image_size: int, field_size: int) -> Tensor:
    """Each of the three updates makes the forward passes that it needs."""
    settings = gan.settings
    c, g = stock_sampler(gan.sampler, image_size, settings.conditioner_dropout)
    d = stock_discriminator(gan, field_size, c.outputs[0].shape[-1])
    optimizers = {}
    for network in (d, g, c):
        adam = keras.optimizers.Adam(
            settings.learning_rate, 0.5, weight_decay=settings.weight_decay
        )
        adam.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
        optimizers[network] = adam

    def descend(network: keras.Model, loss: Tensor, tape: tf.GradientTape) -> None:
        variables = network.trainable_variables
        optimizers[network].apply(tape.gradient(loss, variables), variables)

    @tf.function
    def step(batch: dict[str, Tensor]) -> dict[str, Tensor]:
        real, image, seeds = batch["field"], batch["image"], batch["seed"]
        noise = tf.random.stateless_normal((len(real), settings.noise_size), seeds[0])
        blur = np.float32(0)
        if settings.instance_noise:
            blur = settings.instance_noise * tf.random.stateless_normal(real.shape, seeds[4])
        features = c(image, training=True)
        fake = g([noise, *features], training=True)
        with tf.GradientTape() as tape:
            logits = [d([x + blur, *features]) for x in (real, fake)]
            d_loss = losses.discriminator_loss(logits[0], logits[1], settings.real_label)
        descend(d, d_loss, tape)
        features = c(image, training=True)
        with tf.GradientTape() as tape:
            fake = g([noise, *features], training=True)
            adversarial = losses.generator_loss(d([fake + blur, *features]))
            l2 = losses.l2_loss(real, fake, settings.l2_weight)
            g_loss = adversarial + l2
        descend(g, g_loss, tape)
        with tf.GradientTape() as tape:
            c_loss = losses.conditioner_loss(d([real + blur, *c(image, training=True)]))
        descend(c, c_loss, tape)
        return {
            "loss/discriminator": d_loss,
            "loss/generator_adversarial": adversarial,
            "loss/generator_l2": l2,
            "loss/conditioner": c_loss,
        }

    return step
