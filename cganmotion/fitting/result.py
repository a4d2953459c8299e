"""A fit: solved, corrected by its calibration, and checked."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from cganmotion.fitting import checks
from cganmotion.fitting.bias import bias_terms
from cganmotion.fitting.boundary import Boundary
from cganmotion.fitting.calibration import REGION, Calibration
from cganmotion.fitting.prior import PatientMotion, Scales
from cganmotion.fitting.solver import STEPS, Solution, one_thread, register, slopes_along
from cganmotion.fitting.transform import Transform


@dataclass(frozen=True, eq=False)
class Fit:
    motion: PatientMotion
    boundary: Boundary
    calibration: Calibration
    solution: Solution
    transform: Transform
    refusal: checks.Refusal | None

    def move(self, points: np.ndarray) -> np.ndarray:
        """From MR space to ultrasound space."""
        return self.transform.move(points)

    def radii_mm(self, points: np.ndarray) -> np.ndarray:
        """The radius of the sphere round each moved point that holds the truth 90% of the time."""
        calibration = self.calibration
        radius = calibration.detected_radius if self.boundary.detected else calibration.radius
        return radius(posterior_radii(self.motion, self.solution, points))


def fit(
    motion: PatientMotion,
    boundary: Boundary | np.ndarray,
    confidence: np.ndarray | None = None,
    calibration: Calibration = Calibration(),
) -> Fit:
    """The best fit, or `PoorFit`. Points with a `confidence` are taken for a detector's."""
    if not isinstance(boundary, Boundary):
        boundary = Boundary.from_points(boundary, confidence, detected=confidence is not None)
    result = attempt(motion, boundary, calibration)
    if result.refusal:
        raise checks.PoorFit(result.refusal.cause)
    return result


@one_thread
def attempt(motion: PatientMotion, boundary: Boundary, calibration: Calibration) -> Fit:
    """The fit even if it is refused, so that an evaluation can score it."""
    checks.require_points(boundary)
    # The limits were set with the default scales, so every calibration is judged by those.
    trial = register(motion, boundary, Scales(), checks.TRIAL_STEPS)
    judged = solution = register(motion, boundary, Scales(), STEPS - checks.TRIAL_STEPS, trial)
    if calibration.scales != Scales():
        solution = register(motion, boundary, calibration.scales)

    def move(points: np.ndarray) -> np.ndarray:
        fitted = solution.fitted(motion, points)
        if calibration.bias:
            terms = bias_terms(motion, solution, points)
            return fitted + calibration.bias.at(motion.places(points), terms)
        return fitted

    refusal = checks.poor_match(motion, boundary, judged) or checks.wrong_way_round(
        motion, boundary, trial
    )
    return Fit(motion, boundary, calibration, solution, Transform.sampled(move, motion), refusal)


def posterior_radii(motion: PatientMotion, solution: Solution, points: np.ndarray) -> np.ndarray:
    """The 90% radii if the model were the whole truth."""
    basis = motion.basis(points)
    arms = (
        points - motion.centre + basis.displacement(solution.coefficients)
    ) @ solution.rotation.T
    axes = np.repeat(np.eye(3)[:, None], len(points), axis=1)
    slopes = [slopes_along(axis, arms, basis.along(axis @ solution.rotation)) for axis in axes]
    spread = solution.spread(np.stack(slopes, axis=1))
    # Satterthwaite: a squared Gaussian length is nearly a scaled chi-square.
    total, squares = np.trace(spread, axis1=1, axis2=2), np.square(spread).sum(axis=(1, 2))
    return np.sqrt(squares / total * special.chdtri(total**2 / squares, 1 - REGION))
