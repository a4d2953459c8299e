"""Fits a rigid pose and a motion from the model to boundary points seen in ultrasound.

Tissue at x in the MR is found at R (x + u(x) - centre) + t, with u = mean + sum of c_k mode_k and
c ~ N(0, I). Gauss-Newton steps minimise robust point-to-plane distances plus the priors.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import stats
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from cganmotion.baselines import combinations, principal_modes
from cganmotion.model import MotionModel
from cganmotion.surface import Surface, surface_of
from data_tools.errors import InputError
from data_tools.geometry import Grid, Volume

# The sweep's anatomical axes are taken to be right to about this much.
ROTATION_SD = np.radians(3.5)
LEAST_POINTS, MOST_POINTS = 24, 100_000
LEAST_COVERAGE = 0.7
MOST_RESIDUAL_MM = 2.5
MOST_RADIUS_MM = 5.0
REGION = 0.9

_SAMPLES, _MODES = 512, 12
# What the model's modes leave unexplained: smooth, and independent below the gland's scale.
_SLACK_STRAIN, _SLACK_MM = 0.01, 0.1
_STUDENT_DEGREES = 5.0
_LEAST_NOISE_MM = 0.3
_STEPS = 30


class PoorFit(InputError):
    """The points do not support a confident answer."""


@dataclass(frozen=True, eq=False)
class PatientMotion:
    """Everything that depends on the MR alone, ready for any number of fits."""

    surface: Surface
    mean: Volume
    modes: Volume  # (X, Y, Z, 3, modes)
    mean_on_surface: np.ndarray
    modes_on_surface: np.ndarray

    @classmethod
    def from_basis(
        cls, gland: Volume, grid: Grid, mean: np.ndarray, modes: np.ndarray
    ) -> "PatientMotion":
        """`gland` comes from `smooth_gland`; `modes` are (modes, X, Y, Z, 3) and may be none."""
        surface = surface_of(gland)
        if grid.contains(surface.vertices).mean() < 0.8:
            raise InputError(
                "The gland does not lie in the model's cube. Pass its centre as --centre_mm, or "
                "train with a larger --fov_mm."
            )
        fields = Volume(mean, grid), Volume(np.moveaxis(modes, 0, -1), grid)
        on_surface = np.zeros((len(surface.vertices), 3, 0))
        if len(modes):
            on_surface = fields[1].at(surface.vertices)
        return cls(surface, *fields, fields[0].at(surface.vertices), on_surface)

    @classmethod
    def from_model(
        cls, model: MotionModel, image: Volume, gland: Volume, seed: int = 0
    ) -> "PatientMotion":
        """Takes a Gaussian basis from the model's samples, so any model will do."""
        grid = model.grids.field_grid(image.grid.centre)
        samples = np.concatenate(list(model.chunks(image, _SAMPLES, seed)))
        mean, modes = principal_modes(samples, _MODES)
        centre = gland.grid.to_mm(np.argwhere(gland.array > 0.5)).mean(axis=0)
        slack = _SLACK_STRAIN * _strain_modes(grid.points() - centre)
        return cls.from_basis(gland, grid, mean, np.concatenate([modes, slack]))

    @property
    def centre(self) -> np.ndarray:
        return self.surface.vertices.mean(axis=0)


@dataclass(frozen=True, eq=False)
class Fit:
    motion: PatientMotion
    rotation: np.ndarray
    translation: np.ndarray
    coefficients: np.ndarray
    covariance: np.ndarray  # Of (turn, shift, coefficients).
    residual_mm: float = np.nan  # Robust SD of the points' distances from the surface.
    outlier_share: float = np.nan
    coverage: float = np.nan  # Share of the surface that has a point near it.

    def field(self) -> Volume:
        modes = np.moveaxis(self.motion.modes.array, -1, 0)
        array = combinations(self.motion.mean.array, modes, self.coefficients)
        return Volume(array, self.motion.mean.grid)

    def pose(self, deformed: np.ndarray) -> np.ndarray:
        return (deformed - self.motion.centre) @ self.rotation.T + self.translation

    def unpose(self, points: np.ndarray) -> np.ndarray:
        return (points - self.translation) @ self.rotation + self.motion.centre

    def move(self, points: np.ndarray) -> np.ndarray:
        """From MR space to ultrasound space."""
        return self.pose(points + self.field().at(points))

    def surface(self) -> Surface:
        motion = self.motion
        moved = motion.mean_on_surface + motion.modes_on_surface @ self.coefficients
        return Surface(self.pose(motion.surface.vertices + moved), motion.surface.faces)

    def slopes(self, moved: np.ndarray, modes: np.ndarray) -> np.ndarray:
        """(points, 3, parameters): how moved points change with turn, shift and coefficients."""
        turn = np.cross(np.eye(3), (moved - self.translation)[:, None]).swapaxes(1, 2)
        return np.concatenate(
            [turn, np.broadcast_to(np.eye(3), turn.shape), self.rotation @ modes], 2
        )

    def radii_mm(self, points: np.ndarray) -> np.ndarray:
        """The radius of the sphere round each moved point that holds the truth 90% of the time."""
        slopes = self.slopes(self.move(points), self.motion.modes.at(points))
        spread = slopes @ self.covariance @ slopes.swapaxes(1, 2) + _SLACK_MM**2 * np.eye(3)
        # Satterthwaite: a squared Gaussian length is nearly a scaled chi-square.
        total, squares = np.trace(spread, axis1=1, axis2=2), np.square(spread).sum(axis=(1, 2))
        return np.sqrt(squares / total * stats.chi2.ppf(REGION, total**2 / squares))


def fit(motion: PatientMotion, points: np.ndarray, confidence: np.ndarray | None = None) -> Fit:
    """The best fit, or `PoorFit` if it is not to be trusted."""
    confidence = np.ones(len(points)) if confidence is None else confidence
    points, confidence = points[confidence > 0], confidence[confidence > 0]
    distinct = len(np.unique(points.round(2), axis=0))
    if distinct < LEAST_POINTS or len(points) > MOST_POINTS:
        raise PoorFit(
            f"There are {distinct} usable points; a fit needs {LEAST_POINTS} to {MOST_POINTS:,}."
        )
    result = register(motion, points, confidence)
    turned = Rotation.from_matrix(result.rotation).magnitude()
    if result.residual_mm > MOST_RESIDUAL_MM or result.outlier_share > 0.3:
        cause = (
            f"the points lie {result.residual_mm:.1f} mm from the fitted surface, and "
            f"{result.outlier_share:.0%} are far out"
        )
    elif result.coverage < LEAST_COVERAGE:
        raise PoorFit(
            f"The points cover only {result.coverage:.0%} of the gland, and "
            f"{LEAST_COVERAGE:.0%} is needed. Sweep from apex to base, with points all round."
        )
    elif turned > 6 * ROTATION_SD:
        cause = f"it turns the gland by {np.degrees(turned):.0f} degrees"
    elif stats.chi2.sf(result.coefficients @ result.coefficients, len(result.coefficients)) < 1e-12:
        cause = "it deforms the gland far more than the model allows"
    elif (radius := result.radii_mm(motion.centre[None])[0]) > MOST_RADIUS_MM:
        cause = f"it places the gland only to within {radius:.1f} mm"
    else:
        return result
    raise PoorFit(
        f"The fit is poor: {cause}. Check that the points and the MR are of one patient, and "
        "the sweep's spacing and orientation."
    )


def register(motion: PatientMotion, points: np.ndarray, confidence: np.ndarray) -> Fit:
    """The maximum of the posterior, unchecked. With no modes this is rigid registration."""
    count, trust = motion.modes_on_surface.shape[-1], confidence / confidence.mean()
    prior = np.diag([*[ROTATION_SD**-2] * 3, *[1e-6] * 3, *[1.0] * count])
    middle = np.percentile(points, [5, 95], axis=0).mean(axis=0)
    state = Fit(motion, np.eye(3), middle, np.zeros(count), prior)
    for _ in range(_STEPS):
        surface = state.surface()
        nearest = KDTree(surface.vertices).query(points)[1]
        normals, moved = surface.normals()[nearest], surface.vertices[nearest]
        distances = np.vecdot(points - moved, normals)
        noise = max(1.4826 * float(np.median(np.abs(distances))), _LEAST_NOISE_MM)
        student = (_STUDENT_DEGREES + 1) / (_STUDENT_DEGREES + (distances / noise) ** 2)
        weights = trust * student / (noise**2 * _redundancy(points, distances * student))
        rows = np.einsum(
            "ni,nip->np", normals, state.slopes(moved, motion.modes_on_surface[nearest])
        )
        information = rows.T @ (weights[:, None] * rows) + prior
        turn = Rotation.from_matrix(state.rotation).as_rotvec()
        pull = prior @ np.concatenate([turn, np.zeros(3), state.coefficients])
        step = np.linalg.solve(information, rows.T @ (weights * distances) - pull)
        state = replace(
            state,
            rotation=Rotation.from_rotvec(step[:3]).as_matrix() @ state.rotation,
            translation=state.translation + step[3:6],
            coefficients=state.coefficients + step[6:],
        )
        if np.abs(rows @ step).max() < 0.02:
            break
    near = np.abs(distances) < max(3 * noise, 3.0)
    reach = 0.45 * np.linalg.norm(surface.vertices - state.translation, axis=1).mean()
    return replace(
        state,
        covariance=np.linalg.inv(information),
        residual_mm=noise,
        outlier_share=float(1 - near.mean()),
        coverage=float((KDTree(points[near]).query(surface.vertices)[0] < reach).mean()),
    )


def _redundancy(points: np.ndarray, residuals: np.ndarray) -> float:
    """How many points carry the evidence of one: a detector errs alike in successive frames."""
    neighbours = KDTree(points).query(points, k=2)[1]
    other = np.where(neighbours[:, 0] == np.arange(len(points)), neighbours[:, 1], neighbours[:, 0])
    correlation = np.clip(residuals @ residuals[other] / (residuals @ residuals + 1e-12), 0, 0.9)
    return float((1 + correlation) / (1 - correlation))


def _strain_modes(offsets: np.ndarray) -> np.ndarray:
    """(6, X, Y, Z, 3): the six uniform unit strains."""
    strains = np.zeros((6, 3, 3))
    for mode, (i, j) in enumerate(zip(*np.triu_indices(3), strict=True)):
        strains[mode, i, j] = strains[mode, j, i] = 1 if i == j else 0.5**0.5
    return np.einsum("mij,...j->m...i", strains, offsets)
