import json
from dataclasses import astuple

import numpy as np
import pytest

from data_tools.reporting.tables import write_csv
from landmark_net.commands import compare_variants
from reproduce.__main__ import main
from reproduce.claims import landmark_claims, motion_claims
from tests.helpers import ROOT, TINY_GAN, flags, read_rows, refusal


def test_both_experiments_run_on_a_users_files_and_are_not_run_twice(
    patients, ultrasound_records, work, tmp_path, capsys
):
    sizes = {
        "motion": (ROOT / "prostate_small.flags", TINY_GAN | {"phantom_fov_mm": 40, "steps": 1}),
        "landmark": (ROOT / "landmarks_small.flags", {"filters": 1, "steps": 2}),
    }
    sizes["motion"][1]["batch_size"] = 32  # So that the ensemble has few members.
    sizes["landmark"][1].update(phantom_size=32, phantom_spacing_mm=2)
    for name, (usual, smaller) in sizes.items():
        (tmp_path / f"{name}.flags").write_text("\n".join(flags(flagfile=usual, **smaller)))
    given = {f"{name}_flags": tmp_path / f"{name}.flags" for name in sizes}
    given |= {"patients": patients, "ultrasound": work / "frames/table.csv"}
    given |= {"run_dir": (folder := tmp_path / "run"), "folds": 3, "only_folds": 0}
    assert main(arguments := flags(**given, samples=20, repeats=2)) == 0
    claims = (folder / "claims.md").read_text()
    assert claims in capsys.readouterr().out
    assert (claims.count("| 2 patients "), claims.count("| 16 patients ")) == (5, 4)
    drawn = {path.stem for path in folder.glob("motion/report/*.png")}
    assert drawn == {"samples", "conditioner", "box_plots"}
    rows = read_rows(folder / "landmarks/report/patients.csv")
    own = [row for row in rows if row["model"] == "Multitask GAN"]
    assert sorted(row["seed"] for row in own) == ["0"] * 16 + ["1"] * 16
    column = json.loads((folder / "landmarks/report/metrics.json").read_text())["models"]
    errors, counts = ([float(row[key]) for row in own] for key in ("mean_error_mm", "frames"))
    assert np.average(errors, weights=counts) == pytest.approx(
        column["Multitask GAN"]["mean_mm"], abs=1e-3
    )

    times = {path: path.stat().st_mtime_ns for path in folder.rglob("*.weights.h5")}
    assert main(arguments) == 0
    assert times == {path: path.stat().st_mtime_ns for path in times}
    assert (folder / "claims.md").read_text() == claims


def test_only_the_papers_method_is_judged(tmp_path, capsys):
    given = {"motion_flags": ROOT / "prostate_cpu.flags", "run_dir": tmp_path}
    assert "is not the paper's ensemble" in refusal(main, capsys, **given)


def test_a_comparison_that_could_not_be_tested_is_refused_before_training(
    ultrasound_records, tmp_path, capsys
):
    given = {"data": ultrasound_records.folder, "run_dir": tmp_path / "run", "test_share": 0}
    assert "nobody to test on" in refusal(compare_variants.main, capsys, **given)
    assert not (tmp_path / "run").exists()


def test_a_motion_claim_holds_by_its_own_error_and_says_if_the_other_pays(tmp_path):
    rng = np.random.default_rng(0)
    own, noise = rng.uniform(1, 2, (10, 2)), np.tile([[0.01], [-0.01]], (5, 2))
    offsets = {
        "The paper's ensemble": [0, 0],
        "The paper's single GAN": [0.2, 0],
        "The paper's unconditioned ensemble": [0.2, 0],
        "The paper's ensemble, another's MR": [0, -0.2],
        "Population PCA": [-0.2, 0.2],
    }
    rows = [
        {"model": model, "patient": f"p{n}", "generalisability_mm": g, "specificity_mm": s}
        | {"synthetic": True}
        for model, offset in offsets.items()
        for n, (g, s) in enumerate((own + offset + any(offset) * noise).tolist())
    ]
    write_csv(tmp_path / "p.csv", [rows[index] for index in rng.permutation(len(rows))])
    _, *claims = motion_claims(tmp_path / "p.csv")
    assert [one.held for one in claims] == ["Yes", "No", "No", "Yes, at a cost"]
    assert claims[0].ours.startswith("-0.20 (p = ") and claims[0].data == "10 phantoms"


@pytest.mark.parametrize(
    ("count", "held"), [(8, ["Yes", "No", "Yes", "No"]), (3, ["Too few patients"] * 4)]
)
def test_a_landmark_claim_holds_only_in_the_papers_direction(tmp_path, count, held):
    figures = {
        "Baseline": (0.8, 0.1, 4),
        "Multitask": (0.9, 0.1, 3),
        "Multitask GAN": (0.85, 0.2, 2),
    }
    rows = [
        {"model": model, "seed": 0, "patient": f"p{n}", "frames": 5, "synthetic": False}
        | {"dice": dice - n / 100, "dice_sd": sd, "mean_error_mm": error + n, "gross_share": 0}
        for model, (dice, sd, error) in figures.items()
        for n in range(count)
    ]
    write_csv(tmp_path / "p.csv", rows)
    assert [one.held for one in landmark_claims(tmp_path / "p.csv")] == held


def test_the_manuals_motion_claims_follow_from_its_figures_for_each_patient():
    page = (ROOT / "docs/results.md").read_text()
    claims = motion_claims(ROOT / "docs/motion_patients.csv", "test patients")
    claims += motion_claims(ROOT / "docs/motion_single.csv", "test patients")[1:]
    assert len({claim.claim for claim in claims}) == 5
    for claim in claims:
        assert f"| {' | '.join(astuple(claim))} |" in page
