"""`tf.data` pipelines whose batch depends on the seed and the step alone."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_tools.io.records import Records
from data_tools.training import Tensor
from data_tools.training.startup import has_gpu

_MOST_WORKERS = 8


def step_seeds(seed: Sequence[int], step: Tensor, count: int) -> list[Tensor]:
    """Seeds for `count` stateless draws."""
    key = np.random.SeedSequence(list(seed)).generate_state(1)[0] >> 1
    both = tf.stack([tf.constant(key, tf.int64), tf.cast(step, tf.int64)])
    seeds = tf.random.stateless_uniform((count, 2), both, 0, 2**31 - 1, tf.int64, alg="philox")
    return tf.unstack(seeds)


def by_step(batch_at: Callable[[Tensor], Any], start: int) -> tf.data.Dataset:
    """Endless. Batches are made ahead of the step that needs them."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    batch_at = tf.autograph.experimental.do_not_convert(batch_at)
    # Beside a GPU the cores are free to make several at once. Their order stays the same.
    workers = min(os.cpu_count() or 1, _MOST_WORKERS) if has_gpu() else None
    return tf.data.Dataset.counter(start).map(batch_at, workers).prefetch(2).with_options(options)


def record_reader(
    records: Records,
    listed: Sequence[tuple[str, int]],
    feature: str,
    dtype: str,
    shape: Sequence[int],
) -> Callable[[Tensor], Tensor]:
    """From indices into `listed`, pairs of patient and record, to that feature's arrays.

    Records are read by offset, so no shuffle buffer is needed and any mix of patients is as fast.
    """
    shards = [records.shards[patient] for patient, _ in listed]
    spans = np.array([one.offsets[n : n + 2] for one, (_, n) in zip(shards, listed, strict=True)])
    files = tf.constant([str(records.folder.resolve() / shard.file) for shard in shards])
    offsets = tf.constant(spans[:, 0], tf.int64)

    def read_one(index: Tensor) -> Tensor:
        variant = tf.raw_ops.TFRecordDatasetV2(
            filenames=files[index], compression_type="", buffer_size=0, byte_offsets=offsets[index]
        )
        dataset = tf.data.experimental.from_variant(variant, tf.TensorSpec((), tf.string))
        return dataset.take(1).get_single_element()

    def read(indices: Tensor) -> Tensor:
        examples = tf.stack([read_one(index) for index in tf.unstack(indices)])
        parsed = tf.io.parse_example(examples, {feature: tf.io.FixedLenFeature((), tf.string)})
        return tf.reshape(tf.io.decode_raw(parsed[feature], dtype), (indices.shape[0], *shape))

    return read
