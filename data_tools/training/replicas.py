"""Operations on the whole batch, wherever its parts are. On one device they are trivial."""

import tensorflow as tf
from keras import ops

from data_tools.training import Tensor


def count() -> int:
    context = tf.distribute.get_replica_context()
    return context.num_replicas_in_sync if context else 1


def index() -> Tensor:
    return tf.distribute.get_replica_context().replica_id_in_sync_group if count() > 1 else 0


def gather(rows: Tensor) -> Tensor:
    if count() == 1:
        return rows
    return tf.distribute.get_replica_context().all_gather(rows, axis=0)


def normal(shape: tuple[Tensor, ...], seed: Tensor) -> Tensor:
    """This replica's rows of one Gaussian draw, so the number of devices changes nothing."""
    # Philox by name, since XLA would otherwise choose another generator.
    if count() == 1:
        return tf.random.stateless_normal(shape, seed, alg="philox")
    return ops.take(tf.random.stateless_normal((count(), *shape), seed, alg="philox"), index(), 0)
