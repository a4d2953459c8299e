"""From a Keras detector's logits to probabilities, in TensorFlow or for export."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from data_tools.acceleration import in_pairs
from data_tools.training import Tensor
from data_tools.ultrasound.contours import LANDMARKS
from landmark_net.detection.decoding import refined, window
from landmark_net.settings import CLASSES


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
    return lambda images: in_pairs(function, images)["maps"]


def keras_peaks(network: keras.Model, size: int, sigma: float) -> Callable[[np.ndarray], list]:
    """`find_peaks` for each of a batch of images. Only the pixels round them leave the device."""
    dy, dx = window(sigma).astype(np.int32)

    @tf.function(input_signature=[tf.TensorSpec((None, size, size, 1))], autograph=False)
    def windows(images: Tensor) -> list[Tensor]:
        maps = ops.reshape(probabilities(network(images), 1)[:, :CLASSES], (-1, CLASSES, size**2))
        peaks = ops.argmax(maps[:, :LANDMARKS], axis=-1)
        y, x = peaks // size, peaks % size
        rows, columns = (ops.clip(a[..., None] + b, 0, size - 1) for a, b in ((y, dy), (x, dx)))
        of_class = tf.gather(maps[:, :LANDMARKS], rows * size + columns, batch_dims=2)
        return [x, y, of_class, tf.gather(maps[:, LANDMARKS], rows * size + columns, batch_dims=1)]

    return lambda images: [
        refined(x, y, np.nan_to_num(of_class), np.nan_to_num(of_background), (size, size), sigma)
        for x, y, of_class, of_background in zip(*in_pairs(windows, images), strict=True)
    ]
