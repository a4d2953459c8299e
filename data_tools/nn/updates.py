"""A model of several networks, each with its own optimizer, and all of its state by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from data_tools.nn import Tensor, replicas


@contextmanager
def precision(policy: str) -> Iterator[None]:
    """Layers made inside compute in this format. Their weights stay float32."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def named_weights(network: keras.Model) -> dict[str, keras.Variable]:
    return {
        f"{network.name}/{layer.name}/{weight.name}": weight
        for layer in network.layers
        for weight in layer.weights
    }


def draw_kernels(network: keras.Model, rng: np.random.Generator) -> None:
    """Keras seeds them from Python's global generator, which Dask's threads draw from too."""
    for layer in network.layers:
        config = layer.kernel_initializer.get_config()
        if "seed" in config:
            seeded = layer.kernel_initializer.from_config(
                config | {"seed": int(rng.integers(2**30))}
            )
            layer.kernel.assign(seeded(layer.kernel.shape))


class Trainer(keras.Model):
    """Subclasses register their networks and write `train_step` with `descend`."""

    def __init__(self, precision: str, *seed: int) -> None:
        super().__init__()
        self.rng = np.random.default_rng(seed)
        self.scales_losses = precision == "mixed_float16"
        self.networks: dict[str, keras.Model] = {}
        self.optimizers: dict[str, keras.optimizers.Optimizer] = {}
        self.built = True

    def register(self, network: keras.Model, optimizer: keras.optimizers.Optimizer) -> None:
        draw_kernels(network, self.rng)
        if self.scales_losses:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        optimizer.build(network.trainable_variables)
        self.networks[network.name], self.optimizers[network.name] = network, optimizer

    def descend(self, network: keras.Model, loss: Tensor, tape: tf.GradientTape) -> None:
        """One step on `loss` that changes `network` alone."""
        optimizer, variables = self.optimizers[network.name], network.trainable_variables
        # A strategy sums the replicas' gradients.
        weight = optimizer.scale_loss(ops.ones_like(loss) / replicas.count())
        optimizer.apply(tape.gradient(loss, variables, output_gradients=weight), variables)

    def state(self) -> dict[str, Any]:
        """Everything that a resumed run needs."""
        state: dict[str, Any] = {}
        for name, network in self.networks.items():
            state |= named_weights(network)
            for index, variable in enumerate(self.optimizers[name].variables):
                state[f"optimizer/{name}/{index}"] = variable
        return state
