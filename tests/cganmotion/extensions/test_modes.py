import numpy as np
import pytest
from scipy import stats
from scipy.spatial.transform import Rotation

from cganmotion.extensions.modes import PatientModes, as_gaussian


def fitted(records):
    """Past the cache, which cannot know that a test has changed the fields."""
    return PatientModes.fit.__wrapped__(PatientModes, records, tuple(records.patients), 4, "modes")


def test_a_patients_basis_rebuilds_its_simulations_from_white_coefficients(motion_records):
    modes = fitted(motion_records)
    for own in modes.coefficients.values():
        np.testing.assert_allclose(np.cov(own.T, bias=True), np.eye(4), atol=1e-3)
    basis, fields = modes.bases[0].reshape(8, 8, 8, 5, 3), motion_records.fields("case0")
    rebuilt = basis[..., 0, :] + np.einsum(
        "nk,xyzkc->nxyzc", modes.coefficients["case0"], basis[..., 1:, :]
    )
    assert np.square(rebuilt - fields).mean() < 0.1 * fields.var(axis=0).mean()


def test_more_modes_than_a_patient_has_stay_as_small_as_its_motion(motion_records, monkeypatch):
    def one_mode(patient, simulations=None):
        rng = np.random.default_rng(int(patient[-1]))
        shape, weights = rng.normal(size=(8, 8, 8, 3)), rng.normal(size=(10, 1, 1, 1, 1))
        return np.float32(shape * weights + rng.normal(0, 1e-3, (10, 8, 8, 8, 3)))

    monkeypatch.setattr(motion_records, "fields", one_mode)
    bases = fitted(motion_records).bases
    for patient, basis in zip(motion_records.patients, bases, strict=True):
        variance = one_mode(patient).var(axis=0).sum()
        assert np.square(basis[..., 3:]).sum() == pytest.approx(variance, rel=0.01)


def test_patients_are_mirrored_only_if_the_populations_motion_is_symmetric():
    def bases(centres, push):
        """A balloon at x = centre, a steady push to the right, and modes to the right and front."""
        x = np.indices((8, 8, 8))[0, ..., None] - 3.5 - np.reshape(centres, (-1, 1, 1, 1, 1))
        mean = x * [1, 0, 0] + [push, 0, 0]
        return np.exp(-(x**2) / 8) * np.concatenate([mean, 0 * x + [2, 0, 0, 0, 1, 0]], axis=-1)

    population = bases([-2, -1, 1, 2], push=0)
    np.testing.assert_allclose(
        population[0, ::-1] @ PatientModes(population, {}).mirror, population[3], atol=1e-6
    )
    assert PatientModes(population, {}).mirrored(np.array([1.0, 2])) == pytest.approx(
        [-1, 2], abs=1e-6
    )
    assert not PatientModes(bases([-2, -1, 1, 2], push=1), {}).mirror.size


def test_a_turned_box_becomes_a_round_gaussian_and_each_row_stays_near_its_place():
    box = np.random.default_rng(0).uniform(-(3**0.5), 3**0.5, (4000, 3))
    turned = Rotation.from_euler("xz", [30, 45], degrees=True).apply(box)
    gaussian = as_gaussian(turned)
    assert stats.kstest(np.square(gaussian).sum(axis=1), stats.chi2(3).cdf).statistic < 0.02
    assert np.diag(np.corrcoef(turned.T, gaussian.T)[:3, 3:]).min() > 0.95
