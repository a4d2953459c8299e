import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cganmotion.commands.eval_cgan import main
from cganmotion.cross_validation import settings_for
from cganmotion.evaluation import figures, score
from cganmotion.evaluation.baselines import PopulationPca
from cganmotion.evaluation.metrics import NearestErrors
from cganmotion.runs import BasisRun, GanRun
from cganmotion.settings import MODELS, Experiment, GanSettings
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
    samples = np.concatenate([*PopulationPca.fit(motion_records, names).chunks(None, 4000, 0)])
    np.testing.assert_allclose(samples.mean(axis=0), fields.mean(axis=0), atol=0.12)
    np.testing.assert_allclose(samples.std(axis=0), fields.std(axis=0, ddof=1), rtol=0.06)


def test_the_report_scores_held_out_patients_beside_the_baselines(
    gan_run, motion_records, patients, tmp_path
):
    asked = flags(samples=600, swap_images=True, glands=patients, training_patients=3)
    assert main(flags(ckpt=gan_run, output=tmp_path) + asked) == 0
    rows, split = read_rows(tmp_path / "patients.csv"), GanRun.open(gan_run).split
    for held_out, names in (("True", test := split["test"]), ("False", split["train"][:3])):
        assert sorted({row["patient"] for row in rows if row["held_out"] == held_out}) == names
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    models = [f"Our ensemble{row}" for row in ("", ", another's MR", ", training patients")]
    models += ["Population PCA", "No motion"]
    assert not any(models[2] in one["models"] for one in metrics["paired_t_tests"])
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
    for name in ("samples", "box_plots"):
        assert (tmp_path / f"{name}.png").exists()
        assert (tmp_path / f"{name}.pdf").read_bytes().startswith(b"%PDF")


def test_spread_mean_field_and_errors_in_the_gland_of_a_model_with_known_faults(
    motion_records, patients
):
    real, grid = motion_records.fields("case0"), motion_records.field_grid("case0")
    gland = motion_records.gland("case0", patients)
    outside = (gland.at(grid.points()) <= 0.5)[..., None]

    def scored(fields):
        model = SimpleNamespace(label="", chunks=lambda *_: np.split(np.float32(fields), 2))
        return score(model, motion_records, "case0", 10, 0, gland=gland)

    narrow = scored(real.mean(axis=0) + 0.5 * (real - real.mean(axis=0)) + [0, 3, 4])
    assert (narrow.spread_ratio, narrow.mean_field_mm) == pytest.approx((0.5, 5), rel=1e-4)
    wrong_outside = scored(real + 9 * outside)
    assert wrong_outside.specificity_mm > 5 and 0.1 < outside.mean() < 0.9
    assert wrong_outside.gland_generalisability_mm < 0.01 > wrong_outside.gland_specificity_mm


def test_the_single_gan_and_the_ensemble_take_as_many_steps_in_all():
    def steps(gan):
        each = {name: settings_for(name, gan, Experiment()) for name in MODELS[:3]}
        return {name: (one.steps, one.ensemble) for name, one in each.items()}

    assert steps(GanSettings(steps=100)) == {
        "ensemble": (100, True),
        "single": (800, False),
        "unconditioned": (100, True),
    }
    assert list(steps(GanSettings(steps=800, ensemble=False)).values()) == [
        (100, True),
        (800, False),
        (800, False),
    ]


def test_a_training_patient_is_refused_under_any_name(basis_run, patients, tmp_path, capsys):
    trained = BasisRun.open(basis_run).split["train"][0]
    assert "training patient" in refusal(main, capsys, ckpt=basis_run, patients=trained)
    shutil.copytree(patients / trained, tmp_path / "in" / "renamed")
    write_motion_patient(tmp_path / "in" / "new", seed=99)
    assert convert_motion.main(flags(input=tmp_path / "in", output=tmp_path / "r", fov_mm=40)) == 0
    values = {"ckpt": basis_run, "data": tmp_path / "r", "output": tmp_path / "e", "samples": 9}
    assert "renamed has the name or the MR" in refusal(main, capsys, **values)
    assert main(flags(**values, patients="new")) == 0


def test_figures_four_and_five_draw_the_fields_the_errors_and_the_features_given(
    motion_records, patients
):
    # To the patient's right is to the left of the screen.
    real, sample = (np.broadcast_to(one, (8, 8, 8, 3)) for one in ([2.0, 0, 0], [0, 3.0, 0]))
    glands = {"case0": motion_records.gland("case0", patients)}
    drawn = figures.samples_figure(
        motion_records, [figures.FieldRow("case0", [real, sample])], glands
    ).axes
    outline = drawn[0].collections[1].get_paths()[0].vertices
    assert np.abs(outline).max(axis=0) == pytest.approx([18, 12], abs=1)
    arrows = [(one.collections[0].U.mean(), one.collections[0].V.mean()) for one in drawn[:2]]
    assert arrows == [(-2, 0), (0, 3)]
    (axes,) = figures.box_plots({"Error": {"a": [1, 2, 4]}}).axes
    assert any(list(line.get_ydata()) == [2, 2] for line in axes.lines)
    assert axes.collections[0].get_offsets()[:, 1].tolist() == [1, 2, 4]
    # One channel is bright on the patient's right, and the other at the front.
    features = np.stack(np.indices((8, 8, 8), float)[:2], axis=-1)
    _, right, front = figures.conditioner_figure(motion_records, {"case0": features}, glands).axes
    right, front = (one.images[0].get_array() for one in (right, front))
    assert right[:, :60].min() > right[:, -60:].max() and front[:60].min() > front[-60:].max()
