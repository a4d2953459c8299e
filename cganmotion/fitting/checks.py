"""When a fit is not to be trusted."""

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from cganmotion.fitting.boundary import Boundary, middle
from cganmotion.fitting.prior import PATCHES, PatientMotion, Scales
from cganmotion.fitting.solver import Solution, register
from data_tools.errors import InputError

LEAST_POINTS = 24
LEAST_COVERAGE = 0.7
SIZE_RATIOS = (0.75, 1.3)
MOST_SLACK = 2.0
MOST_SCATTER = 0.15  # In gland radii.
MOST_ROTATION_DEG = 30.0
# The signs of R, A and S that would mend each fault, and by how much the log of the marginal
# likelihood must then rise. Apex and base look more alike than front and back do.
FAULTS = {
    "upside down": ((1, -1, 1), 3.0),
    "reversed from apex to base": ((1, 1, -1), 12.0),
    "upside down and reversed": ((1, -1, -1), 6.0),
}
TRIAL_STEPS = 4
_USUAL_SLACK = 0.5
NOT_CHECKED = (
    "Not checked, since shape cannot show it: that left and right are the right way round, and "
    "that both scans are of one patient."
)


class PoorFit(InputError):
    """The boundary does not support a confident answer."""


def require_points(boundary: Boundary) -> None:
    if len(boundary.uncut_points) < LEAST_POINTS:
        raise PoorFit(
            f"There are {len(boundary.uncut_points)} usable points; a fit needs {LEAST_POINTS}."
        )


def coverage(vertices: np.ndarray, boundary: Boundary, radius_mm: float) -> float:
    """The share of the fitted surface that has a point near it."""
    return float((KDTree(boundary.uncut_points).query(vertices)[0] < 0.45 * radius_mm).mean())


def poor_match(motion: PatientMotion, boundary: Boundary, solution: Solution) -> str | None:
    """What is wrong with the fitted surface, if anything."""
    surface = solution.surface(motion)
    size = _size(boundary.uncut_points) / _size(motion.surface.vertices)
    covered = coverage(surface.vertices, boundary, motion.radius_mm)
    scatter = float(np.median(surface.distances(boundary.uncut_points)))
    rotation = np.degrees(Rotation.from_matrix(solution.rotation).magnitude())
    if size < SIZE_RATIOS[1] and covered < LEAST_COVERAGE:
        return (
            f"The points cover only {covered:.0%} of the gland, and {LEAST_COVERAGE:.0%} is "
            "needed. Sweep from apex to base, with points all round."
        )
    if not SIZE_RATIOS[0] < size < SIZE_RATIOS[1]:
        cause = f"the gland is {size:.2f} times as long in ultrasound as in the MR"
    elif scatter > MOST_SCATTER * motion.radius_mm:
        cause = f"half of the points lie over {scatter:.1f} mm from the fitted surface"
    elif solution.slack > MOST_SLACK:
        cause = f"the two shapes differ {solution.slack:.1f} times as much as is usual"
    elif rotation > MOST_ROTATION_DEG:
        cause = f"it rotates the gland by {rotation:.0f} degrees"
    else:
        return None
    return f"The fit is poor: {cause}. Check both outlines, and the sweep's spacing and axes."


def wrong_way_round(motion: PatientMotion, boundary: Boundary, trial: Solution) -> str | None:
    """Fits the sweep the other ways round, each for as many steps as `trial` took."""
    # A gland that fits closely as it is can gain from another way round only by chance.
    gains, caution = {}, max(1.0, _USUAL_SLACK / trial.slack) ** 2
    for fault, (signs, margin) in FAULTS.items():
        other = register(motion, boundary.flipped(signs), Scales(), TRIAL_STEPS)
        if (gain := PATCHES * (trial.cost - other.cost)) > caution * margin:
            gains[fault] = gain
    if not gains:
        return None
    return (
        f"The sweep seems to be {max(gains, key=gains.__getitem__)}: the gland fits clearly "
        "better the other way. Check the axes in both headers, or the sign of --frame_step_mm "
        "and that the probe is at the bottom of the frames."
    )


def _size(points: np.ndarray) -> float:
    return float(np.median(np.linalg.norm(points - middle(points), axis=1)))
