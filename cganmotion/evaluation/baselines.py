"""What a motion model has to beat."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from cganmotion.model import MotionModel, chunk_sizes
from cganmotion.pca import combinations, population_fields, principal_modes
from cganmotion.runs import SHIPPED_PCA, MotionRun
from data_tools.errors import InputError
from data_tools.geometry import Volume
from data_tools.motion_records import MotionGrids, MotionRecords
from data_tools.training.checkpoints import load_arrays

PCA_MODES = 20


class NoMotion(MotionModel):
    label = "No motion"

    def __init__(self, grids: MotionGrids) -> None:
        self.grids = grids

    def chunks(self, image: Volume, count: int, seed: int) -> Iterator[np.ndarray]:
        for size in chunk_sizes(count):
            yield np.zeros((size, *[self.grids.field_size] * 3, 3), np.float32)


class PopulationPca(MotionModel):
    """A Gaussian over the training patients' leading modes. It ignores the MR."""

    label = "Population PCA"

    def __init__(self, grids: MotionGrids, mean: np.ndarray, modes: np.ndarray) -> None:
        self.grids, self.mean, self.modes = grids, mean.astype("f"), modes.astype("f")

    @classmethod
    def fit(cls, records: MotionRecords, patients: Sequence[str]) -> PopulationPca:
        return cls(records.grids, *principal_modes(population_fields(records, patients), PCA_MODES))

    @classmethod
    def of_run(cls, run: MotionRun, folder: Path | None = None) -> PopulationPca:
        """Of a run's training patients: in `folder` if they are there, or in its own records."""
        if run.is_shipped:
            return cls(run.grids, **load_arrays(run.folder / SHIPPED_PCA))
        trained = set(run.training_images)
        records = MotionRecords(run.records_folder(folder))
        if not trained <= set(records.image_hashes.values()):
            records = MotionRecords(run.records_folder(None))
        names = [name for name in records.patients if records.image_hashes[name] in trained]
        if len(names) < len(run.split["train"]):
            raise InputError(
                f"{records.folder}: has lost training patients, which PCA is fitted to."
            )
        return cls.fit(records, names)

    def chunks(self, image: Volume, count: int, seed: int) -> Iterator[np.ndarray]:
        rng = np.random.default_rng(seed)
        for size in chunk_sizes(count):
            yield combinations(self.mean, self.modes, rng.standard_normal((size, len(self.modes))))
