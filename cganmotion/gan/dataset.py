"""A GAN's minibatches: fields read from disk as they are needed, each with its patient's MR."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from cganmotion.gan.augmentation import move_fields, move_images, random_affines
from cganmotion.gan.layers import network_image
from cganmotion.settings import GanSettings
from data_tools.errors import InputError
from data_tools.motion_records import MotionRecords
from data_tools.training import Tensor
from data_tools.training.datasets import by_step, record_reader, step_seeds


def motion_dataset(
    records: MotionRecords,
    patients: Sequence[str],
    groups: Sequence[int],
    settings: GanSettings,
    scale_mm: float,
    start: int = 0,
) -> tf.data.Dataset:
    """Endless batches of `field` and `image`, from the patients' simulations in `groups`."""
    grids, size = records.grids, settings.image_size(records.grids)
    # A patient's first record is the MR.
    listed = [(name, 1 + i) for name in patients for i in records.simulations_in(name, groups)]
    if not listed:
        raise InputError(f"{records.folder}: these patients have no field in the groups {groups}.")
    read = record_reader(records, listed, "field", "float32", [*[grids.field_size] * 3, 3])
    names, owners = np.unique([name for name, _ in listed], return_inverse=True)
    images = tf.constant(np.stack([network_image(records.image(one).array, size) for one in names]))
    # With fewer fields than a batch, some come twice.
    pool = np.resize(np.arange(len(listed)), max(len(listed), settings.batch_size))

    def batch_at(step: Tensor) -> dict[str, Tensor]:
        choice, motion = step_seeds((settings.seed, *groups, len(listed)), step, 2)
        chosen = tf.random.experimental.stateless_shuffle(pool, choice)[: settings.batch_size]
        affines = random_affines(motion, settings.batch_size, settings)
        their_images = tf.gather(images, tf.gather(owners, chosen))
        return {
            "field": move_fields(read(chosen) / scale_mm, *affines, grids.field_mm),
            "image": move_images(their_images, *affines, grids.fov_mm / size),
        }

    return by_step(batch_at, start)
