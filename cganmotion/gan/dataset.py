"""A GAN's minibatches: fields read from disk as they are needed, each with its patient's MR."""

import logging
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from cganmotion.gan.augmentation import move_fields, move_images, random_affines
from cganmotion.gan.groups import mirrored_groups
from cganmotion.gan.layers import network_image
from cganmotion.modes import MIRROR_SIGNS, PatientModes, as_gaussian, require_simulations
from cganmotion.settings import GanSettings
from data_tools.errors import InputError
from data_tools.motion_records import MotionRecords
from data_tools.training import Tensor
from data_tools.training.datasets import by_step, record_reader, step_seeds

log = logging.getLogger(__name__)

# A patient, one of their simulations, and whether it is mirrored.
Example = tuple[str, int, bool]


def motion_dataset(
    records: MotionRecords,
    patients: Sequence[str],
    groups: Sequence[int],
    settings: GanSettings,
    scale_mm: float,
    start: int = 0,
) -> tf.data.Dataset:
    """Endless batches of `field` and `image`, from the patients' simulations in `groups`.

    With `paired_modes` they also have `coefficients`, which describe each field as z would.
    """
    grids, size = records.grids, settings.image_size(records.grids)
    examples, coefficients = _examples(records, patients, groups, settings)
    names, simulations, mirrored = map(np.array, zip(*examples, strict=True))
    # A patient's first record is the MR.
    listed = list(zip(names.tolist(), (1 + simulations).tolist(), strict=True))
    read = record_reader(records, listed, "field", "float32", [*[grids.field_size] * 3, 3])
    names, owners = np.unique(names, return_inverse=True)
    images = tf.constant(np.stack([network_image(records.image(one).array, size) for one in names]))
    # With fewer fields than a batch, some come twice.
    pool = np.resize(np.arange(len(listed)), max(len(listed), settings.batch_size))

    def batch_at(step: Tensor) -> dict[str, Tensor]:
        choice, motion = step_seeds((settings.seed, *groups, len(listed)), step, 2)
        chosen = tf.random.experimental.stateless_shuffle(pool, choice)[: settings.batch_size]
        matrices, shifts = random_affines(motion, settings.batch_size, settings)
        matrices *= tf.where(tf.gather(mirrored, chosen)[:, None, None], MIRROR_SIGNS, 1)
        their_images = tf.gather(images, tf.gather(owners, chosen))
        batch = {
            "field": move_fields(read(chosen) / scale_mm, matrices, shifts, grids.field_mm),
            "image": move_images(their_images, matrices, shifts, grids.fov_mm / size),
        }
        if settings.paired_modes:
            batch["coefficients"] = tf.gather(coefficients, chosen)
        return batch

    return by_step(batch_at, start)


def _examples(
    records: MotionRecords, patients: Sequence[str], groups: Sequence[int], settings: GanSettings
) -> tuple[list[Example], np.ndarray | None]:
    """What this GAN trains on, and with `paired_modes` the coefficients of each example."""

    def listed(wanted: Sequence[int], mirrored: bool) -> list[Example]:
        return [(p, i, mirrored) for p in patients for i in records.simulations_in(p, wanted)]

    if not (examples := listed(groups, False)):
        raise InputError(f"{records.folder}: these patients have no field in the groups {groups}.")
    if not settings.paired_modes and not settings.mirror:
        return examples, None
    require_simulations(records, patients, settings.paired_modes, "paired_modes")
    modes = PatientModes.fit(records, patients, settings.paired_modes or 3)
    if settings.mirror and modes.mirror.size:
        examples += listed(mirrored_groups(groups), True)
    elif settings.mirror:
        log.info("These patients' motion is lopsided, so their mirror images are not used.")
    if not settings.paired_modes:
        return examples, None
    rows = [
        modes.mirrored(modes.coefficients[name][i]) if mirrored else modes.coefficients[name][i]
        for name, i, mirrored in examples
    ]
    return examples, as_gaussian(np.array(rows))
