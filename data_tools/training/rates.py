"""Learning rates that Keras's callbacks can change, though a model has several optimizers."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


def adam(rate: float, decay_steps: int | None = None, **options: Any) -> keras.Optimizer:
    """With `decay_steps`, the rate falls along a cosine, whose height `Rates` can change.

    A `fit` that goes on for longer starts another cosine, and so never stands still.
    """
    if not decay_steps:
        return keras.optimizers.Adam(rate, **options)
    height = tf.Variable(float(rate), False)
    cosine = keras.optimizers.schedules.CosineDecayRestarts(height, decay_steps, t_mul=1.0)
    optimizer = keras.optimizers.Adam(cosine, **options)
    optimizer.cosine = cosine
    return optimizer


def _rate(optimizer: keras.Optimizer) -> float:
    return float(keras.ops.convert_to_numpy(optimizer.learning_rate))


class Rates:
    """Stands as `model.optimizer` for the first of several. All rates keep in proportion."""

    def __init__(self, optimizers: Sequence[keras.Optimizer]) -> None:
        self._each = [getattr(one, "inner_optimizer", one) for one in optimizers]
        rates = [_rate(one) for one in self._each]
        self._ratios = [rate / rates[0] if rates[0] else 1.0 for rate in rates]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_each"][0], name)

    @property
    def learning_rate(self) -> Any:
        return self._each[0].learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        for optimizer, ratio in zip(self._each, self._ratios, strict=True):
            if cosine := getattr(optimizer, "cosine", None):
                cosine.initial_learning_rate.assign(1.0)
                fallen_to = max(_rate(optimizer), 1e-12)
                cosine.initial_learning_rate.assign(float(rate) * ratio / fallen_to)
            else:
                optimizer.learning_rate = float(rate) * ratio
