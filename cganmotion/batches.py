"""A member's minibatches, read from disk as they are needed."""

import functools
from collections.abc import Sequence

import numpy as np

from cganmotion.augmentation import move_fields, move_images, random_affines
from cganmotion.convolutions import resize_matrix
from cganmotion.settings import GanSettings
from data_tools.motion_records import MotionRecords
from data_tools.nn.loop import Batch

_CACHED_IMAGES = 256


def network_image(image: np.ndarray, size: int) -> np.ndarray:
    """A prepared MR as a network sees it: (size, size, size, 1), with unit variance again."""
    if len(image) != size:
        weights = resize_matrix(len(image), size)
        image = np.einsum("ai,bj,ck,ijk->abc", weights, weights, weights, image, optimize=True)
        image = (image - image.mean()) / image.std()
    return np.ascontiguousarray(image[..., None], np.float32)


class MotionBatches:
    """Draws from the simulations of `patients` that fall in `groups`, across all patients."""

    def __init__(
        self,
        records: MotionRecords,
        patients: Sequence[str],
        groups: Sequence[int],
        settings: GanSettings,
        image_size: int,
        scale_mm: float,
    ) -> None:
        self.records, self.settings, self.scale_mm = records, settings, scale_mm
        self.image_mm = records.grids.fov_mm / image_size
        self.stream = sum(2**group for group in groups)
        self.examples = [
            (patient, int(simulation))
            for patient in patients
            for simulation in np.flatnonzero(np.isin(records.groups[patient], groups))
        ]
        self.image = functools.lru_cache(_CACHED_IMAGES)(
            lambda patient: network_image(records.image(patient).array, image_size)
        )

    def __call__(self, step: int) -> Batch:
        rng = np.random.default_rng([self.settings.seed, self.stream, step])
        size, available = self.settings.batch_size, len(self.examples)
        chosen = [self.examples[i] for i in rng.choice(available, size, replace=available < size)]
        fields = np.concatenate([self.records.fields(name, [index]) for name, index in chosen])
        images = np.stack([self.image(name) for name, _ in chosen])
        affines = random_affines(rng, size, self.settings)
        return {
            "field": move_fields(fields / self.scale_mm, *affines, self.records.grids.field_mm),
            "image": move_images(images, *affines, self.image_mm),
            "seed": rng.integers(2**31, size=(5, 2), dtype=np.int32),
        }
