"""Fields as a mean and a few modes."""

import math
from collections.abc import Sequence

import numpy as np
import scipy

from data_tools.motion_records import MotionRecords

_PCA_BYTES = 2**29


def population_fields(
    records: MotionRecords, patients: Sequence[str], centred: bool = False
) -> np.ndarray:
    """The patients' simulations, thinned evenly past 512 MB. `centred` removes each one's mean."""
    total = sum(map(records.count, patients))
    stride = math.ceil(total * 12 * records.grids.field_size**3 / _PCA_BYTES)
    each = (records.fields(name, range(0, records.count(name), stride)) for name in patients)
    return np.concatenate([fields - fields.mean(axis=0) if centred else fields for fields in each])


def principal_modes(fields: np.ndarray, modes: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and modes (modes, X, Y, Z, 3) scaled so that their coefficients are N(0, 1)."""
    flat = fields.reshape(len(fields), -1)
    mean, modes = flat.mean(axis=0), max(min(modes, len(flat) - 1, flat.shape[1] - 1), 1)
    scaled = np.zeros((modes, flat.shape[1]), flat.dtype)
    if (centred := flat - mean).any():
        _, sizes, shapes = scipy.sparse.linalg.svds(centred, modes, rng=0)
        scaled = (sizes[:, None] * shapes)[::-1] / (len(flat) - 1) ** 0.5
    # So that a mode's sign does not depend on the solver.
    scaled *= np.sign(scaled[np.arange(modes), np.abs(scaled).argmax(axis=1)])[:, None]
    return mean.reshape(fields.shape[1:]), scaled.reshape(-1, *fields.shape[1:])


def combinations(mean: np.ndarray, modes: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    return mean + np.tensordot(coefficients.astype(np.float32), modes, axes=1)
