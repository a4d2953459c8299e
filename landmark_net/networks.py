"""The detector S and the discriminator D of Fig. 2. Images are (batch, rows, columns, channels)."""

import keras
import numpy as np
from keras import layers

from data_tools.training import Tensor
from data_tools.training.layers import normalized
from data_tools.ultrasound.contours import LANDMARKS
from landmark_net.settings import CLASSES, LandmarkSettings

LEVELS = 5
_HEAD_GAIN, _HEAD_LIFT = 3.0, 2.0
DISCRIMINATOR_POOLING = (4, 4, 4, 2, 2, 2)


def encoder_block(x: Tensor, filters: int, pooling: int, name: str) -> Tensor:
    """Pooling before the relu gives the same result from less work."""
    x = normalized(layers.Conv2D(filters, 5, padding="same", use_bias=False, name=name)(x), name)
    x = layers.MaxPooling2D(pooling, padding="same", name=f"{name}_pool")(x)
    return layers.ReLU(name=f"{name}_relu")(x)


def decoder_block(x: Tensor, filters: int, name: str) -> Tensor:
    x = layers.UpSampling2D(name=f"{name}_upsampling")(x)
    x = normalized(layers.Conv2D(filters, 5, padding="same", use_bias=False, name=name)(x), name)
    return layers.ReLU(name=f"{name}_relu")(x)


def build_detector(settings: LandmarkSettings, size: int) -> keras.Model:
    """S(x) as logits: seven classes, then the contour if the variant has one. No skips."""
    x = image = keras.Input((size, size, 1), name="image")
    for level in range(LEVELS):
        x = encoder_block(x, settings.filters * 2**level, 2, f"encoder{level}")
    last = settings.completed().decoder_filters
    assert last
    for level in reversed(range(LEVELS)):
        x = decoder_block(x, last * 2**level, f"decoder{level}")
    head = layers.Conv2D(
        CLASSES + (settings.variant != "baseline"), 1, name="head", kernel_initializer="zeros"
    )
    logits = layers.Activation("linear", dtype="float32", name="logits")(head(x))
    detector = keras.Model(image, logits, name="detector")
    _initialize_head(head, detector.get_layer("decoder0_norm"))
    return detector


def _initialize_head(head: layers.Conv2D, normalization: layers.BatchNormalization) -> None:
    """From a random start, a landmark may share its channel or find it dead, and never recover.

    So each map starts on channels of its own, which start well above the relu's zero.
    """
    channels, maps = head.kernel.shape[2:]
    pairs, kernel = np.arange(max(channels, maps)), np.zeros((channels, maps), "float32")
    kernel[pairs % channels, pairs % maps] = _HEAD_GAIN / np.sqrt(max(channels / maps, 1))
    head.kernel.assign(kernel[None, None])
    normalization.beta.assign(np.full(channels, _HEAD_LIFT))
    # Nearly every pixel is background and off the contour, so the output starts there.
    prior = np.array([0.0] * LANDMARKS + [6.0, -3.0])[:maps]
    head.bias.assign(prior - _HEAD_LIFT * kernel.sum(axis=0))


def build_discriminator(settings: LandmarkSettings, size: int) -> keras.Model:
    """D(x, contour) as a logit: the encoder with a sixth layer and faster pooling.

    It stops at one cell, so inputs smaller than the paper's use fewer layers.
    """
    inputs = [keras.Input((size, size, 1), name=name) for name in ("image", "contour")]
    x = layers.Concatenate(name="pair")(inputs)
    for level, pooling in enumerate(DISCRIMINATOR_POOLING):
        if x.shape[1] > 1:
            filters = settings.filters * 2 ** min(level, LEVELS - 1)
            x = encoder_block(x, filters, pooling, f"encoder{level}")
    x = layers.Conv2D(1, 1, name="head")(x)
    logit = layers.GlobalAveragePooling2D(dtype="float32", name="logit")(x)
    return keras.Model(inputs, logit, name="discriminator")
