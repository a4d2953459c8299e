"""From a Keras detector's logits to probabilities, in TensorFlow or for export."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from data_tools.training import Tensor
from data_tools.training.startup import has_avx512, has_gpu
from landmark_net.decoding import CLASSES


def probabilities(logits: Tensor, axis: int = -1) -> Tensor:
    """Seven classes, then any contour, along `axis`."""
    # A CPU's own softmax is slow over so few classes, so this one works on whole maps.
    maps = ops.moveaxis(logits, -1, 1)
    classes = ops.exp(maps[:, :CLASSES] - ops.max(maps[:, :CLASSES], axis=1, keepdims=True))
    parts = [classes / ops.sum(classes, axis=1, keepdims=True)]
    if logits.shape[-1] > CLASSES:
        parts.append(ops.sigmoid(maps[:, CLASSES:]))
    return ops.moveaxis(ops.concatenate(parts, axis=1), 1, axis)


def maps_function(network: keras.Model, size: int, axis: int = -1) -> Any:
    """From `image` (batch, size, size, 1) in [0, 1] to `maps`."""
    signature = [tf.TensorSpec((None, size, size, 1), name="image")]
    return tf.function(
        lambda image: {"maps": probabilities(network(image), axis)}, signature, autograph=False
    )


def keras_maps(network: keras.Model, size: int) -> Callable[[np.ndarray], np.ndarray]:
    """For a `FrameDetector` that follows the network's current weights."""
    function = maps_function(network, size, axis=1)
    # Without AVX-512, oneDNN takes 100 times longer over one image than over two.
    doubles = not (has_avx512() or has_gpu())

    def maps(images: np.ndarray) -> np.ndarray:
        batch = images.repeat(2, axis=0) if doubles and len(images) == 1 else images
        return function(batch)["maps"].numpy()[: len(images)]

    return maps
