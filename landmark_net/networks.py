"""The detector S and the discriminator D of Fig. 2. Images are (batch, rows, columns, channels)."""

import keras
import numpy as np
from keras import layers

from data_tools.training import Tensor
from data_tools.training.layers import normalized
from data_tools.ultrasound.contours import LANDMARKS
from landmark_net.layers import LARGEST_TINY_MAP, TrimmedConv2D, UpConv2D
from landmark_net.settings import LandmarkSettings

LEVELS = 5
_HEAD_GAIN = 3.0
DISCRIMINATOR_POOLING = (4, 4, 4, 2, 2, 2)


def encoder_block(x: Tensor, filters: int, pooling: int, name: str) -> Tensor:
    """Pooling before the relu gives the same result from less work."""
    kind = TrimmedConv2D if x.shape[1] <= LARGEST_TINY_MAP else layers.Conv2D
    x = normalized(kind(filters, 5, padding="same", use_bias=False, name=name)(x), name)
    x = layers.MaxPooling2D(pooling, padding="same", name=f"{name}_pool")(x)
    return layers.ReLU(name=f"{name}_relu")(x)


def decoder_block(x: Tensor, filters: int, name: str) -> Tensor:
    x = normalized(UpConv2D(filters, 5, padding="same", use_bias=False, name=name)(x), name)
    return layers.ReLU(name=f"{name}_relu")(x)


def build_detector(settings: LandmarkSettings, size: int) -> keras.Model:
    """S(x) as logits: seven classes, then the contour if the variant has one. No skips."""
    x = image = keras.Input((size, size, 1), name="image")
    for level in range(LEVELS):
        x = encoder_block(x, settings.filters * 2**level, 2, f"encoder{level}")
    last = settings.completed().decoder_filters
    for level in reversed(range(LEVELS)):
        x = decoder_block(x, last * 2**level, f"decoder{level}")
    # Nearly every pixel is background and off the contour, so the output starts there.
    prior = [0.0] * LANDMARKS + [6.0] + ([] if settings.variant == "baseline" else [-3.0])
    head = layers.Conv2D(len(prior), 1, kernel_initializer="zeros", name="head")
    logits = layers.Activation("linear", dtype="float32", name="logits")(head(x))
    head.bias.assign(prior)
    # From a random start, two landmarks may settle on one channel and never part.
    channels = np.arange(max(last, len(prior)))
    own_channel = np.zeros((last, len(prior)), "float32")
    own_channel[channels % last, channels % len(prior)] = _HEAD_GAIN
    head.kernel.assign((own_channel / np.sqrt(max(last / len(prior), 1)))[None, None])
    return keras.Model(image, logits, name="detector")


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
