"""The detector S and the discriminator D of Fig. 2. Images are (batch, rows, columns, channels)."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from data_tools.contours import LANDMARKS
from data_tools.nn import Tensor
from data_tools.nn.layers import Filter
from landmark_net.settings import LandmarkSettings

LEVELS = 5
CLASSES = LANDMARKS + 1
DISCRIMINATOR_POOLING = (4, 4, 4, 2, 2, 2)


class Conv(Filter):
    def __init__(self, inputs: int, outputs: int, side: int = 5, **options: Any) -> None:
        super().__init__((side, side, inputs, outputs), **options)

    def apply(self, x: Tensor, kernel: Tensor) -> Tensor:
        # On a tiny map the outer taps meet only padding, and oneDNN is very slow with them.
        if (cut := kernel.shape[0] // 2 + 1 - max(x.shape[1:3])) > 0:
            side = kernel.shape[0] - 2 * cut
            kernel = ops.slice(kernel, (cut, cut, 0, 0), (side, side, *kernel.shape[2:]))
        return ops.conv(x, kernel, padding="same")


class UpConv(Conv):
    """Nearest up-sampling by 2 and a 5 x 5 convolution, in 9/25 of the arithmetic.

    Taps that fall on copies of one pixel are summed, which leaves a 3 x 3 kernel for each of the
    four output pixels that an input pixel becomes.
    """

    def apply(self, x: Tensor, kernel: Tensor) -> Tensor:
        source, phase, tap = np.indices((3, 2, 5))
        lands = ((phase + tap) // 2 == source).astype("float32")
        table = np.einsum("api,bqj->abpqij", lands, lands).reshape(36, 25)
        inputs, outputs = kernel.shape[2:]
        summed = ops.matmul(ops.cast(table, kernel.dtype), ops.reshape(kernel, (25, -1)))
        phases = ops.swapaxes(ops.reshape(summed, (9, 4, inputs, outputs)), 1, 2)
        y = ops.conv(x, ops.reshape(phases, (3, 3, inputs, 4 * outputs)), padding="same")
        return tf.nn.depth_to_space(y, 2)


def _pooled(x: Tensor, factor: int) -> Tensor:
    """Pooling before the relu gives the same result from less work."""
    return ops.relu(ops.max_pool(x, factor, padding="same"))


class Detector(keras.Model):
    """S(x) as logits: seven classes, then the contour if the variant has one. No skips."""

    def __init__(self, settings: LandmarkSettings) -> None:
        super().__init__(name="detector")
        widths = [settings.filters * 2**level for level in range(LEVELS)]
        self.encoder = [
            Conv(inputs, widths[level], normalise=True, name=f"encoder{level}")
            for level, inputs in enumerate([1, *widths[:-1]])
        ]
        self.decoder = [
            UpConv(inputs, widths[level], normalise=True, name=f"decoder{level}")
            for level, inputs in reversed(list(enumerate([*widths[1:], widths[-1]])))
        ]
        # Nearly every pixel is background and off the contour, so the output starts there.
        prior = [0.0] * LANDMARKS + [6.0] + ([] if settings.variant == "baseline" else [-3.0])
        self.head = Conv(widths[0], len(prior), side=1, normalise=False, name="head")
        self.head.bias.assign(prior)
        self.built = True

    def call(self, image: Tensor, training: bool = False) -> Tensor:
        x = image
        for layer in self.encoder:
            x = _pooled(layer(x, training=training), 2)
        for layer in self.decoder:
            x = ops.relu(layer(x, training=training))
        return ops.cast(self.head(x), "float32")


class Discriminator(keras.Model):
    """D(x, contour) as a logit: the encoder with a sixth layer and faster pooling.

    It stops at one cell, so inputs smaller than the paper's use fewer layers.
    """

    def __init__(self, settings: LandmarkSettings, size: int) -> None:
        super().__init__(name="discriminator")
        convs, inputs = [], 2
        for level, factor in enumerate(DISCRIMINATOR_POOLING):
            if size > 1:
                width = settings.filters * 2 ** min(level, LEVELS - 1)
                convs.append(Conv(inputs, width, normalise=True, name=f"encoder{level}"))
                inputs, size = width, -(-size // factor)
        self.encoder = convs
        self.head = Conv(inputs, 1, side=1, normalise=False, name="head")
        self.built = True

    def call(self, image: Tensor, contour: Tensor, training: bool = False) -> Tensor:
        x = ops.concatenate([image, contour], axis=-1)
        for layer, factor in zip(self.encoder, DISCRIMINATOR_POOLING, strict=False):
            x = _pooled(layer(x, training=training), factor)
        return ops.mean(ops.cast(self.head(x), "float32"), axis=(1, 2))
