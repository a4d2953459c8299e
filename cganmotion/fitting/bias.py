"""The error that one protocol makes in every patient, as a regression on the fit."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from cganmotion.fitting.prior import PatientMotion
from cganmotion.fitting.solver import Solution

# Where landmarks are usually placed, in gland radii from the centre.
_SITES = {
    "apex": (0, 0, -1),
    "bladder neck": (0, 0.5, 0.75),
    "posterior base": (0, -0.4, 0.5),
    "centre": (0, 0, 0),
}
_SITE_WIDTH = 0.4
TERMS = ("constant", "position", "tilt", "rotation", "deformation", "gap", *_SITES)
# In patients' worth of evidence that there is no bias.
_RIDGES = (1.0, 3.0, 10.0, 30.0, 100.0, 1e6)
_REACH_SD = 4.0

Triple = tuple[float, ...]


@dataclass(frozen=True)
class Bias:
    weights: tuple[Triple, ...]  # For each axis, a weight for each term.
    # The mean and SD of the landmarks' places, beyond which the correction fades.
    centre: Triple
    spread: Triple

    def __post_init__(self) -> None:
        weights, extent = np.array(self.weights, float), np.array([self.centre, self.spread], float)
        finite = np.isfinite(weights).all() and np.isfinite(extent).all()
        if weights.shape != (3, len(TERMS)) or extent.shape != (2, 3) or not finite:
            raise ValueError(f"its bias needs 3 x {len(TERMS)} weights, a centre and a spread")
        if (extent[1] <= 0).any():
            raise ValueError("the spread of its bias must be positive")

    def at(self, places: np.ndarray, terms: np.ndarray) -> np.ndarray:
        return np.vecdot(_faded(terms, places, self.centre, self.spread), np.array(self.weights))


def bias_terms(motion: PatientMotion, solution: Solution, points: np.ndarray) -> np.ndarray:
    """(points, 3, terms), in mm."""
    offsets = points - motion.centre
    squares = cdist(motion.places(points), list(_SITES.values()), "sqeuclidean")
    terms = np.broadcast_arrays(
        motion.radius_mm,
        offsets,
        offsets[:, 2:] * [0, 1, 0],
        offsets @ solution.rotation.T - offsets,
        solution.deformation(motion, points) @ solution.rotation.T,
        solution.gaps_near(motion, points),
        *motion.radius_mm * np.exp(-squares.T[..., None] / (2 * _SITE_WIDTH**2)),
    )
    return np.stack(terms, axis=-1)


def regress(
    errors: np.ndarray, places: np.ndarray, terms: np.ndarray, patients: np.ndarray
) -> tuple[Bias, dict[str, Bias]]:
    """Ridge regression of each axis's error on its terms: with everyone, and without each patient.

    Each axis takes the ridge that predicts left-out patients best.
    """
    names, owners = np.unique(patients, return_inverse=True)
    centre, spread = places.mean(axis=0).round(3), places.std(axis=0).round(3) + 0.01
    terms = _faded(terms, places, centre, spread)
    sizes = np.maximum(np.sqrt(np.square(terms).mean(axis=0)), 1e-3)
    terms = terms / sizes
    # A row for each patient left out, then one for nobody.
    kept = (owners != np.arange(len(names) + 1)[:, None]).astype(float)
    grams = np.tensordot(kept, terms[..., :, None] * terms[..., None, :], 1)
    moments = np.tensordot(kept, terms * errors[..., None], 1)
    ridges = np.multiply.outer(_RIDGES, np.eye(len(TERMS)) * len(owners) / len(names))
    weights = np.linalg.solve(grams + ridges[:, None, None], moments[..., None])[..., 0]
    left_out = errors - np.vecdot(terms, weights[:, owners])
    best = np.square(left_out).sum(axis=1).argmin(axis=0)
    chosen = (weights[best, :, np.arange(3)].swapaxes(0, 1) / sizes).round(5).tolist()
    extent = tuple(centre.tolist()), tuple(spread.tolist())
    *without, overall = (Bias(tuple(map(tuple, one)), *extent) for one in chosen)
    return overall, dict(zip(names, without, strict=True))


def _faded(
    terms: np.ndarray, places: np.ndarray, centre: ArrayLike, spread: ArrayLike
) -> np.ndarray:
    """Landmarks cluster on the midline, and say nothing of the gland's sides."""
    squares = np.square((places - centre) / spread).sum(axis=1) / _REACH_SD**2
    return terms * np.exp(-(squares**3))[:, None, None]
