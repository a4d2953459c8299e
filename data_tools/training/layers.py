"""What the networks of both papers share: normalisation, precision, seeds, and folding."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras import layers

from data_tools.training import Tensor

serializable = keras.saving.register_keras_serializable("prostate_biopsy_models")


def normalized(x: Tensor, convolution: str) -> Tensor:
    """Batch normalisation, named so that `folded` finds the convolution before it."""
    # Keras's momentum of 0.99 leaves the moving statistics stale after a short run.
    options = {"momentum": 0.9, "synchronized": True, "name": f"{convolution}_norm"}
    return layers.BatchNormalization(**options)(x)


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


def folded(network: keras.Model) -> tuple[keras.Model, Callable[[], None]]:
    """For inference, with each batch normalisation folded into its convolution.

    The function that comes with it folds again, after the network's weights have changed.
    """
    named = {layer.name: layer for layer in network.layers}
    pairs = [(named[name], named[f"{name}_norm"]) for name in named if f"{name}_norm" in named]
    if not isinstance(network, keras.Function):
        return network, lambda: None
    biased = {"use_bias": True, "kernel_initializer": "zeros"}
    copies = {conv.name: conv.from_config(conv.get_config() | biased) for conv, _ in pairs}

    def call(layer: keras.Layer, x: Tensor, *others: Tensor, **options: Any) -> Tensor:
        is_folded = any(layer is norm for _, norm in pairs)
        return x if is_folded else copies.get(layer.name, layer)(x, *others, **options)

    def fold() -> None:
        for conv, norm in pairs:
            gamma, beta, mean, variance = norm.get_weights()
            kernel, *bias = conv.get_weights()
            scale = gamma / np.sqrt(variance + norm.epsilon)
            outputs = scale[:, None] if isinstance(conv, layers.Conv3DTranspose) else scale
            copies[conv.name].set_weights([kernel * outputs, beta + (sum(bias) - mean) * scale])

    copy = keras.models.clone_model(network, clone_function=lambda one: one, call_function=call)
    fold()
    return copy, fold
