"""The detector's maps, as a graph for TensorFlow or ONNX Runtime."""

from collections.abc import Callable

import tensorflow as tf
from keras import ops

from data_tools.nn import Tensor
from landmark_net.networks import CLASSES, Detector


def maps_function(detector: Detector, size: int) -> Callable[[Tensor], Tensor]:
    """From images (batch, size, size, 1) in [0, 1] to the seven probabilities and the contour's."""

    @tf.function(input_signature=[tf.TensorSpec((None, size, size, 1), name="image")])
    def maps(image: Tensor) -> Tensor:
        logits = detector(image)
        classes = ops.softmax(logits[..., :CLASSES])
        if logits.shape[-1] == CLASSES:
            return classes
        return ops.concatenate([classes, ops.sigmoid(logits[..., CLASSES:])], axis=-1)

    return maps
