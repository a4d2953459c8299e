"""Operations on the whole batch, wherever its parts are. On one device they are trivial."""

from collections.abc import Callable

import tensorflow as tf
from keras import ops

from data_tools.nn import Tensor


def count() -> int:
    context = tf.distribute.get_replica_context()
    return context.num_replicas_in_sync if context else 1


def mean(value: Tensor) -> Tensor:
    if count() == 1:
        return value
    return tf.distribute.get_replica_context().all_reduce("mean", value)


def gather(rows: Tensor) -> Tensor:
    if count() == 1:
        return rows
    return tf.distribute.get_replica_context().all_gather(rows, axis=0)


def own_rows(whole: Tensor) -> Tensor:
    if count() == 1:
        return whole
    index = tf.distribute.get_replica_context().replica_id_in_sync_group
    return ops.take(ops.reshape(whole, (count(), -1, *whole.shape[1:])), index, axis=0)


def draw(distribution: Callable[..., Tensor], shape: tuple[int, ...], seed: Tensor) -> Tensor:
    """This replica's rows of one stateless draw, so the number of devices changes nothing."""
    return own_rows(distribution((shape[0] * count(), *shape[1:]), seed=seed))


def dropout(x: Tensor, rate: float, seed: Tensor | None) -> Tensor:
    """Does nothing without a seed, as when sampling."""
    if seed is None or rate == 0:
        return x
    kept = draw(tf.random.stateless_uniform, tuple(x.shape), seed) >= rate
    return x * (ops.cast(kept, x.dtype) / (1 - rate))
