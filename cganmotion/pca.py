"""Fields as a mean and a few modes."""

import math
from collections.abc import Sequence

import numpy as np
import scipy

from data_tools.motion_records import MotionRecords

_PCA_BYTES = 2**29
_MOST_EXACT = 1024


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
    if len(flat) < 2:
        return fields[0], np.zeros_like(fields)
    mean, modes = flat.mean(axis=0), min(modes, len(flat) - 1, flat.shape[1])
    if len(flat) <= _MOST_EXACT:
        centred, last = flat - mean, len(flat) - 1
        gram = (centred @ centred.T).astype(float)
        _, weights = scipy.linalg.eigh(gram, subset_by_index=(last - modes + 1, last))
        scaled = weights.T[::-1].astype(flat.dtype) @ centred / last**0.5
        # As scikit-learn does, so that a mode's sign does not depend on the solver.
        scaled *= np.sign(scaled[np.arange(modes), np.abs(scaled).argmax(axis=1)])[:, None]
    else:
        from sklearn.decomposition import PCA  # It takes longer to import than a fit takes.

        with np.errstate(invalid="ignore"):  # Identical fields have no variance to share out.
            pca = PCA(modes, svd_solver="randomized", random_state=0).fit(flat)
        scaled = pca.components_ * np.sqrt(pca.explained_variance_)[:, None]
    return mean.reshape(fields.shape[1:]), scaled.reshape(-1, *fields.shape[1:])


def combinations(mean: np.ndarray, modes: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    return mean + np.tensordot(coefficients.astype(np.float32), modes, axes=1)
