import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cganmotion.basis.training import mirror_of, patient_bases
from cganmotion.commands.eval_cgan import main
from cganmotion.evaluation import figures
from cganmotion.evaluation.baselines import PopulationPca
from cganmotion.evaluation.metrics import NearestErrors
from cganmotion.runs import BasisRun, GanRun
from data_tools.commands import convert_motion
from tests.helpers import flags, read_rows, refusal, write_motion_patient


@given(st.integers(0, 2**31), st.integers(1, 9))
def test_both_errors_equal_brute_force_in_any_chunks(seed, chunks):
    rng = np.random.default_rng(seed)
    simulated, samples = (np.float32(rng.normal(2, 3, (n, 3, 3, 3, 3))) for n in (7, 20))
    rmse = np.sqrt(np.square(samples[:, None] - simulated).sum(-1).mean(axis=(2, 3, 4)))
    errors = NearestErrors(simulated)
    for chunk in np.array_split(samples, chunks):
        errors.add(chunk)
    assert errors.generalisability == pytest.approx(rmse.min(axis=0).mean(), rel=1e-5)
    assert errors.specificity == pytest.approx(rmse.min(axis=1).mean(), rel=1e-5)


def test_pca_samples_have_the_populations_mean_and_variance(motion_records):
    names = motion_records.patients
    fields = np.concatenate([motion_records.fields(name) for name in names])
    samples = np.concatenate(list(PopulationPca(motion_records, names).chunks(None, 4000, 0)))
    np.testing.assert_allclose(samples.mean(axis=0), fields.mean(axis=0), atol=0.12)
    np.testing.assert_allclose(samples.std(axis=0), fields.std(axis=0, ddof=1), rtol=0.06)


def test_a_patients_basis_rebuilds_its_simulations_from_white_coefficients(motion_records):
    bases, coefficients = patient_bases(motion_records, motion_records.patients, modes=4)
    for own in np.split(coefficients, 6):
        np.testing.assert_allclose(np.cov(own.T, bias=True), np.eye(4), atol=1e-3)
    basis, fields = bases[0].reshape(8, 8, 8, 5, 3), motion_records.fields("case0")
    rebuilt = basis[..., 0, :] + np.einsum("nk,xyzkc->nxyzc", coefficients[:10], basis[..., 1:, :])
    assert np.square(rebuilt - fields).mean() < 0.1 * fields.var(axis=0).mean()


def test_more_modes_than_a_patient_has_stay_as_small_as_its_motion(motion_records, monkeypatch):
    def one_mode(patient, simulations=None):
        rng = np.random.default_rng(int(patient[-1]))
        shape, weights = rng.normal(size=(8, 8, 8, 3)), rng.normal(size=(10, 1, 1, 1, 1))
        return np.float32(shape * weights + rng.normal(0, 1e-3, (10, 8, 8, 8, 3)))

    monkeypatch.setattr(motion_records, "fields", one_mode)
    bases, _ = patient_bases(motion_records, motion_records.patients, modes=4)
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
        population[0, ::-1] @ mirror_of(population), population[3], atol=1e-6
    )
    assert not mirror_of(bases([-2, -1, 1, 2], push=1)).size


def test_the_report_scores_held_out_patients_beside_the_baselines(
    gan_run, motion_records, tmp_path
):
    assert main(flags(ckpt=gan_run, samples=600, output=tmp_path, swap_images=True)) == 0
    rows, test = read_rows(tmp_path / "patients.csv"), GanRun.open(gan_run).split["test"]
    assert sorted({row["patient"] for row in rows}) == test
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    models = ["Ensemble", "Population PCA", "No motion", "Ensemble, another's MR"]
    assert list(metrics["models"]) == models
    sizes = [
        np.sqrt(np.square(motion_records.fields(p)).sum(-1).mean(axis=(1, 2, 3))) for p in test
    ]
    still = metrics["models"]["No motion"]
    assert still["generalisability_mm"]["median"] == pytest.approx(np.mean(sizes), rel=1e-4)
    assert still["specificity_mm"]["median"] == pytest.approx(np.min(sizes, 1).mean(), rel=1e-4)
    pair = [
        [r["specificity_mm"] for r in metrics["patients"] if r["model"] == m] for m in models[:2]
    ]
    assert metrics["paired_t_tests"][0]["specificity_mm"]["p"] == stats.ttest_rel(*pair).pvalue
    assert {"samples.png", "box_plots.png"} <= {path.name for path in tmp_path.iterdir()}


def test_a_training_patient_is_refused_under_any_name(basis_run, patients, tmp_path, capsys):
    trained = BasisRun.open(basis_run).split["train"][0]
    assert "training patient" in refusal(main, capsys, ckpt=basis_run, patients=trained)
    shutil.copytree(patients / trained, tmp_path / "in" / "renamed")
    write_motion_patient(tmp_path / "in" / "new", seed=99)
    assert convert_motion.main(flags(input=tmp_path / "in", output=tmp_path / "r", fov_mm=40)) == 0
    values = {"ckpt": basis_run, "data": tmp_path / "r", "output": tmp_path / "e", "samples": 9}
    assert "renamed has the name or the MR" in refusal(main, capsys, **values)
    assert main(flags(**values, patients="new")) == 0


def test_figures_four_and_five_draw_the_fields_the_errors_and_the_features_given(motion_records):
    # To the patient's right is to the left of the screen.
    real, sample = (np.broadcast_to(one, (8, 8, 8, 3)) for one in ([2.0, 0, 0], [0, 3.0, 0]))
    drawn = figures.samples_figure(motion_records, {"case0": (real, sample[None])}).axes
    arrows = [(one.collections[0].U.mean(), one.collections[0].V.mean()) for one in drawn[:2]]
    assert arrows == [(-2, 0), (0, 3)]
    (axes,) = figures.box_plots({"Error": {"a": [1, 2, 4]}}).axes
    assert any(list(line.get_ydata()) == [2, 2] for line in axes.lines)
    features = np.broadcast_to(np.arange(3.0), (4, 4, 4, 3))
    panels = figures.conditioner_figure(np.full((8, 8, 8), 9.0), features).axes
    assert [one.images[0].get_array().mean() for one in panels] == [9, 0, 1, 2]
