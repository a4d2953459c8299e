"""What sampling, evaluation and fitting ask of any motion model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from cganmotion.settings import Folds
from data_tools.errors import InputError, reading
from data_tools.geometry import Volume
from data_tools.motion_records import MotionGrids, MotionRecords
from data_tools.runs import RUN_FILE, Run
from data_tools.splits import fold_split

CHUNK = 512


class MotionModel(ABC):
    label: str
    grids: MotionGrids

    @abstractmethod
    def chunks(self, image: Volume, count: int, seed: int) -> Iterator[np.ndarray]:
        """`count` independent fields, as arrays (at most CHUNK, X, Y, Z, 3) in mm and RAS.

        `image` comes from `grids.prepare`; the fields lie on `grids.field_grid` of its centre.
        """

    def sample(self, mr: Volume, count: int, seed: int = 0) -> list[Volume]:
        """Fields for an MR as it was read."""
        image = self.grids.prepare(mr)
        grid = self.grids.field_grid(image.grid.centre)
        return [Volume(field, grid) for chunk in self.chunks(image, count, seed) for field in chunk]


class TrainedModel(MotionModel):
    """A model that comes from a run folder."""

    def __init__(self, run: Run) -> None:
        self.run = run
        with reading(run.folder / RUN_FILE, "a run description"):
            self.grids = MotionGrids(**run.model["grids"])
            self._load()

    @abstractmethod
    def _load(self) -> None: ...


def chunk_sizes(count: int) -> list[int]:
    return [min(CHUNK, count - start) for start in range(0, count, CHUNK)]


def split_of(records: MotionRecords, folds: Folds) -> dict[str, list[str]]:
    split = fold_split(
        records.patients, folds.folds, folds.fold, folds.split_seed, folds.validation_patients
    )
    trained = {records.image_hashes[name]: name for name in split["train"]}
    for name in split["validation"] + split["test"]:
        if twin := trained.get(records.image_hashes[name]):
            raise InputError(
                f"{records.folder}: {name} and {twin} have the same MR, so holding one out would "
                "hold out nothing. Put their simulations in one folder and convert again."
            )
    return split


def describe_data(records: MotionRecords, training: Sequence[str]) -> dict[str, Any]:
    """The grids, and a way to recognise a training patient under another name."""
    hashes = [records.image_hashes[patient] for patient in training]
    return {"grids": asdict(records.grids), "training_images": hashes}
