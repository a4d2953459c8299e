"""Beyond the paper: each patient's fields as a mean and a few modes that match across patients."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import block_diag, orthogonal_procrustes, polar
from scipy.special import ndtri

from cganmotion.pca import population_fields, principal_modes
from data_tools.errors import InputError
from data_tools.motion_records import MotionRecords

# Multiplying a vector by this mirrors it from left to right.
MIRROR_SIGNS = np.array([-1, 1, 1], np.float32)
_ALIGNMENTS = 4


@dataclass(frozen=True, eq=False)
class PatientModes:
    bases: np.ndarray  # (patients, X, Y, Z, 3 (1 + modes)): the mean's vector, then each mode's.
    coefficients: dict[str, np.ndarray]  # For each patient, (simulations, modes).

    @classmethod
    def fit(cls, records: MotionRecords, patients: Sequence[str], modes: int) -> "PatientModes":
        """Coefficients are whitened projections on the population's modes, so a mode means the
        same thing in every patient. Regressing a patient's fields on them gives that patient's
        version, and the average of those versions gives better modes to project on.
        """
        _, shapes = principal_modes(population_fields(records, patients, centred=True), modes)
        for _ in range(_ALIGNMENTS):
            each = (_patient_basis(records.fields(patient), shapes) for patient in patients)
            bases, coefficients = zip(*each, strict=True)
            shapes = np.mean(bases, axis=0)[1:]
        stacked = np.stack([np.concatenate(one, axis=-1) for one in bases])
        return cls(stacked, dict(zip(patients, coefficients, strict=True)))

    @cached_property
    def mirror(self) -> np.ndarray:
        """M such that `basis[::-1] @ M` is the basis of a patient's left-right mirror image.

        It is empty if the population's motion is lopsided: no mirror image is then a patient.
        """
        average = self.bases.mean(axis=0)
        vectors = average.reshape(*average.shape[:3], -1, 3)
        mirrored, plain = (
            np.moveaxis(one, 3, -1).reshape(-1, one.shape[3])[:, 1:]
            for one in (vectors[::-1] * MIRROR_SIGNS, vectors)
        )
        # A mirrored mode is another mix of the modes: a push to the right becomes one to the left.
        mixing = block_diag(1, orthogonal_procrustes(mirrored, plain)[0])
        mirror = np.kron(mixing, np.diag(MIRROR_SIGNS)).astype(np.float32)
        lopsided = np.square(average[::-1] @ mirror - average).mean()
        return mirror if lopsided < 0.25 * np.square(self.bases - average).mean() else mirror[:0]

    def mirrored(self, coefficients: np.ndarray) -> np.ndarray:
        """The coefficients of those fields' mirror images."""
        return coefficients @ self.mirror[4::3, 4::3]


def require_simulations(
    records: MotionRecords, patients: Sequence[str], modes: int, flag: str
) -> None:
    for patient in patients:
        if records.count(patient) < 2 * (modes + 1):
            raise InputError(
                f"{records.folder}: {patient} has {records.count(patient)} simulations, and "
                f"--{flag}={modes} needs {2 * (modes + 1)}."
            )


def as_gaussian(coefficients: np.ndarray) -> np.ndarray:
    """The rows, moved smoothly so that they look like draws from N(0, I).

    Ranks make each column Gaussian. That makes them jointly so only if they are independent,
    which is what the unmixing is for.
    """
    from sklearn.decomposition import FastICA
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings():
        # Columns that are Gaussian already have no best unmixing, and need none.
        warnings.simplefilter("ignore", ConvergenceWarning)
        ica = FastICA(random_state=0)
        sources = ica.fit_transform(coefficients.astype(float))
    ranks = sources.argsort(axis=0).argsort(axis=0)
    # Turning back keeps each column's meaning, and leaves N(0, I) as it is.
    return (ndtri((ranks + 0.5) / len(ranks)) @ polar(ica.mixing_)[0].T).astype(np.float32)


def _patient_basis(fields: np.ndarray, shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and modes (1 + modes, X, Y, Z, 3), and the coefficients (simulations, modes)."""
    mean = fields.mean(axis=0)
    centred = (fields - mean).reshape(len(fields), -1)
    # Within a patient, plain projections are nearly collinear and a regression on them explodes.
    # These are the white coefficients that fit best, by orthogonal Procrustes.
    coefficients = len(fields) ** 0.5 * polar(centred @ shapes.reshape(len(shapes), -1).T)[0]
    modes = coefficients.T @ centred / len(fields)
    return np.concatenate([mean[None], modes.reshape(shapes.shape)]), coefficients
