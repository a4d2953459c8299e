"""What a motion model has to beat."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from sklearn.decomposition import PCA

from cganmotion.model import MotionModel, chunk_sizes
from data_tools.geometry import Volume
from data_tools.motion_records import MotionGrids, MotionRecords

PCA_MODES = 20
_PCA_BYTES = 2**29


def principal_modes(fields: np.ndarray, modes: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and modes (modes, X, Y, Z, 3) scaled so that their coefficients are N(0, 1)."""
    flat = fields.reshape(len(fields), -1)
    if len(flat) < 2:
        return fields[0], np.zeros_like(fields)
    pca = PCA(min(modes, len(flat) - 1, flat.shape[1]), svd_solver="randomized", random_state=0)
    with np.errstate(invalid="ignore"):  # Identical fields have no variance to share out.
        pca.fit(flat)
    scaled = pca.components_ * np.sqrt(pca.explained_variance_)[:, None]
    return pca.mean_.reshape(fields.shape[1:]), scaled.reshape(-1, *fields.shape[1:])


def population_fields(
    records: MotionRecords, patients: Sequence[str], centred: bool = False
) -> np.ndarray:
    """The patients' simulations, thinned evenly past 512 MB. `centred` removes each one's mean."""
    total = sum(map(records.count, patients))
    stride = math.ceil(total * 12 * records.grids.field_size**3 / _PCA_BYTES)
    each = (records.fields(name, range(0, records.count(name), stride)) for name in patients)
    return np.concatenate([own - own.mean(axis=0) if centred else own for own in each])


def combinations(mean: np.ndarray, modes: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    return mean + np.tensordot(coefficients.astype(np.float32), modes, axes=1)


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

    def __init__(self, records: MotionRecords, patients: Sequence[str]) -> None:
        self.grids = records.grids
        self.mean, self.modes = principal_modes(population_fields(records, patients), PCA_MODES)

    def chunks(self, image: Volume, count: int, seed: int) -> Iterator[np.ndarray]:
        rng = np.random.default_rng(seed)
        for size in chunk_sizes(count):
            yield combinations(self.mean, self.modes, rng.standard_normal((size, len(self.modes))))
