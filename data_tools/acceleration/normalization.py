"""Batch normalisation that trains in fewer and longer passes over memory."""

import math

import tensorflow as tf
from keras import layers, ops

from data_tools.training import Tensor, replicas

_LARGE_MAP = 2**19  # Numbers in one image's map.


def normalize(layer: layers.BatchNormalization, x: Tensor, training: bool) -> Tensor:
    if not (training and layer.trainable) or replicas.count() > 1:
        return layer.call(x, training=training)
    large = len(x.shape) == 4 and math.prod(x.shape[1:]) >= _LARGE_MAP
    outputs, mean, variance = (_fused if large else _by_rows)(layer, ops.cast(x, "float32"))
    for moving, value in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
        moving.assign(layer.momentum * moving + (1 - layer.momentum) * value)
    return ops.cast(outputs, layer.compute_dtype)


def _by_rows(layer: layers.BatchNormalization, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With the last two axes joined: a CPU is slow to broadcast over a few channels."""
    width, channels = (1, *x.shape[1:])[-2:]
    rows = ops.reshape(x, (-1, width * channels))
    powers = ops.stack([ops.mean(rows, axis=0), ops.mean(rows * rows, axis=0)])
    moments = ops.mean(ops.reshape(powers, (2, width, channels)), axis=1)
    mean, variance = moments[0], ops.maximum(moments[1] - moments[0] ** 2, 0.0)
    scale = layer.gamma * ops.rsqrt(variance + layer.epsilon)
    rows = rows * ops.tile(scale, [width]) + ops.tile(layer.beta - mean * scale, [width])
    return ops.reshape(rows, (-1, *x.shape[1:])), mean, variance


def _fused(layer: layers.BatchNormalization, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """TensorFlow's own kernel makes fewer passes over a map that no cache holds."""
    gamma, beta = map(ops.convert_to_tensor, (layer.gamma, layer.beta))
    outputs, mean, unbiased = tf.compat.v1.nn.fused_batch_norm(
        x, gamma, beta, epsilon=layer.epsilon
    )
    count = ops.cast(ops.size(x) // x.shape[-1], "float32")
    return outputs, mean, unbiased * (1 - 1 / count)
