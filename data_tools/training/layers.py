"""Batch normalisation for both papers, and copies of a network in other layers."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from data_tools.training import Tensor, replicas

serializable = keras.saving.register_keras_serializable("prostate_biopsy_models")
_LARGE_MAP = 2**19  # Numbers in one image's map.


class FasterLayer:
    """Marks a subclass of a stock layer that computes the same in less time."""

    def stock_layers(self) -> list[keras.Layer]:
        """The layers that this one stands for. The last takes its weights."""
        stock = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("keras"))
        return [stock.from_config(self.get_config())]  # type: ignore[attr-defined]


@serializable
class RowBatchNormalization(FasterLayer, layers.BatchNormalization):
    """Trains in fewer and longer passes over memory than the stock layer."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        if not (training and self.trainable):
            return super().call(inputs, training=False)
        large = len(inputs.shape) == 4 and math.prod(inputs.shape[1:]) >= _LARGE_MAP
        normalize = self._fused if large and replicas.count() == 1 else self._by_rows
        outputs, mean, variance = normalize(inputs)
        for moving, value in ((self.moving_mean, mean), (self.moving_variance, variance)):
            moving.assign(self.momentum * moving + (1 - self.momentum) * value)
        return outputs

    def _by_rows(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """With the last two axes joined: a CPU is slow to broadcast over a few channels."""
        width, channels = inputs.shape[-2:]
        rows = ops.cast(ops.reshape(inputs, (-1, width * channels)), "float32")
        powers = ops.stack([ops.mean(rows, axis=0), ops.mean(rows * rows, axis=0)])
        moments = replicas.mean(ops.mean(ops.reshape(powers, (2, width, channels)), axis=1))
        mean, variance = moments[0], ops.maximum(moments[1] - moments[0] ** 2, 0.0)
        scale = self.gamma * ops.rsqrt(variance + self.epsilon)
        rows = rows * ops.tile(scale, [width]) + ops.tile(self.beta - mean * scale, [width])
        outputs = ops.reshape(ops.cast(rows, self.compute_dtype), (-1, *inputs.shape[1:]))
        return outputs, mean, variance

    def _fused(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """TensorFlow's own kernel makes fewer passes over a map that no cache holds."""
        gamma, beta = map(ops.convert_to_tensor, (self.gamma, self.beta))
        outputs, mean, unbiased = tf.compat.v1.nn.fused_batch_norm(
            ops.cast(inputs, "float32"), gamma, beta, epsilon=self.epsilon
        )
        count = ops.cast(ops.size(inputs) // inputs.shape[-1], "float32")
        return ops.cast(outputs, self.compute_dtype), mean, unbiased * (1 - 1 / count)


def normalized(x: Tensor, convolution: str) -> Tensor:
    """Batch normalisation, named so that `folded` finds the convolution before it."""
    # Keras's momentum of 0.99 leaves the moving statistics stale after a short run.
    options = {"momentum": 0.9, "synchronized": True, "name": f"{convolution}_norm"}
    return RowBatchNormalization(**options)(x)


@contextmanager
def precision(policy: str) -> Iterator[None]:
    """Layers made inside compute in this format. Their weights stay float32."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def seeded(network: keras.Model, rng: np.random.Generator) -> keras.Model:
    """Redraws the kernels. Keras seeds them from Python's generator, which Dask's threads share."""
    for layer in network.layers:
        initializer = getattr(layer, "kernel_initializer", None)
        if initializer and "seed" in (config := initializer.get_config()):
            draw = initializer.from_config(config | {"seed": int(rng.integers(2**30))})
            layer.kernel.assign(draw(layer.kernel.shape))
    return network


def _stock_layers(layer: keras.Layer) -> list[keras.Layer] | None:
    return layer.stock_layers() if isinstance(layer, FasterLayer) else None


def in_stock_layers(
    network: keras.Model, replace: Callable[[keras.Layer], list[keras.Layer] | None] = _stock_layers
) -> keras.Model:
    """The network with stock layers for our faster ones. It shares the others."""
    chains = {layer.name: chain for layer in network.layers if (chain := replace(layer))}
    copy = _with_replaced(network, chains)
    for name, chain in chains.items():
        chain[-1].set_weights(network.get_layer(name).get_weights())
    return copy


def folded(network: keras.Model) -> tuple[keras.Model, Callable[[], None]]:
    """For inference, with each batch normalisation folded into its convolution.

    The function that comes with it folds again, after the network's weights have changed.
    """
    named = {layer.name: layer for layer in network.layers}
    pairs = [(named[name], named[f"{name}_norm"]) for name in named if f"{name}_norm" in named]
    if not pairs or not isinstance(network, keras.Function):
        return network, lambda: None
    chains: dict[str, list[keras.Layer]] = {norm.name: [] for _, norm in pairs}
    for conv, _ in pairs:
        config = conv.get_config() | {"use_bias": True, "kernel_initializer": "zeros"}
        chains[conv.name] = [conv.from_config(config)]
    copy = _with_replaced(network, chains)

    def fold() -> None:
        for conv, norm in pairs:
            gamma, beta, mean, variance = norm.get_weights()
            kernel, *bias = conv.get_weights()
            scale = gamma / np.sqrt(variance + norm.epsilon)
            outputs = scale[:, None] if isinstance(conv, layers.Conv3DTranspose) else scale
            chains[conv.name][0].set_weights([kernel * outputs, beta + (sum(bias) - mean) * scale])

    fold()
    return copy, fold


def _with_replaced(network: keras.Model, chains: dict[str, list[keras.Layer]]) -> keras.Model:
    def call(layer: keras.Layer, x: Tensor, **options: Any) -> Tensor:
        if layer.name not in chains:
            return layer(x, **options)
        for replacement in chains[layer.name]:
            x = replacement(x)
        return x

    return keras.models.clone_model(network, clone_function=lambda layer: layer, call_function=call)
