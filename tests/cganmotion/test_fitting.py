import json

import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from cganmotion.commands import eval_fit
from cganmotion.commands.fit_motion import main
from cganmotion.fitting import PatientMotion, PoorFit, fit
from cganmotion.surface import smooth_gland
from data_tools.contours import SPACE_COLUMNS
from data_tools.geometry import LPS_SIGNS, Grid, Volume
from data_tools.markups import Markups, read_markups, write_markups
from data_tools.volumes import read_volume, write_volume
from tests.helpers import ellipsoid, flags, oblique_grid, read_rows, refusal, write_table

CENTRE, RADII = oblique_grid().centre, np.array([18, 12, 15])
TURN, SHIFT = Rotation.from_euler("xyz", [3, -2, 4], degrees=True), np.array([80, -40, 25])
STRETCH = np.array([0.08, -0.07, 0.03])
TARGETS = CENTRE + np.array([[10, -4, 3], [-8, 5, -6.0]])


def truth(points):
    return TURN.apply((points - CENTRE) * (1 + STRETCH)) + SHIFT


def boundary(count=300, noise=0.5, seed=0):
    rng = np.random.default_rng(seed)
    directions = rng.normal(size=(count, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return truth(CENTRE + RADII * directions) + rng.normal(0, noise, (count, 3))


@pytest.fixture(scope="module")
def motion():
    gland = smooth_gland(ellipsoid(Grid.cube(CENTRE, 60, 0.8), CENTRE, RADII))
    grid = Grid.cube(CENTRE, 10, 5.0)
    modes = 0.07 * np.eye(3)[:, None, None, None] * (grid.points() - CENTRE)
    return PatientMotion.from_basis(gland, grid, 0 * modes[0], modes)


@pytest.mark.parametrize("outliers", [0, 30])
def test_a_known_pose_and_stretch_are_recovered(motion, outliers):
    points = boundary()
    points[:outliers] += [0, 10, 0]
    result = fit(motion, points)
    errors = np.linalg.norm(result.move(TARGETS) - truth(TARGETS), axis=1)
    assert errors.max() < 0.45
    assert result.coefficients * 0.07 == pytest.approx(STRETCH, abs=0.025)


def test_confidence_decides_between_two_sets_of_points(motion):
    points = np.vstack([boundary(), boundary(seed=1) + [1.5, 0, 0]])
    for weights, offset in (([1, 0.01], 0), ([0.01, 1], 1.5)):
        moved = fit(motion, points, np.repeat(weights, 300)).move(CENTRE[None])[0]
        assert moved == pytest.approx(SHIFT + [offset, 0, 0], abs=0.25)


def test_fewer_and_noisier_points_widen_the_region(motion):
    narrow, wide = (fit(motion, p).radii_mm(TARGETS) for p in (boundary(), boundary(70, 1.5)))
    assert (wide > 1.5 * narrow).all()


@pytest.mark.parametrize(
    ("points", "cause"),
    [
        (boundary(12), "12 usable points"),
        (np.tile(boundary(6), (20, 1)), "6 usable points"),
        (boundary(900)[boundary(900)[:, 2] > SHIFT[2] + 6], "cover only|poor"),
        (boundary(2000)[np.abs(boundary(2000)[:, 2] - SHIFT[2]) < 1], "cover only"),
        (2 * boundary(), "poor"),
        (np.random.default_rng(0).uniform(-30, 30, (300, 3)), "poor"),
    ],
)
def test_unsupported_fits_are_refused(motion, points, cause):
    with pytest.raises(PoorFit, match=cause):
        fit(motion, points)


@pytest.fixture
def options(basis_run, patients, tmp_path):
    cells = {f"confidence{n}": 0.8 for n in range(1, 7)} | {"image": "sweep", "status": "ok"}
    rows = [
        {"frame": frame, **cells, **dict(zip(SPACE_COLUMNS, six, strict=True))}
        for frame, six in enumerate(boundary().reshape(-1, 18))
    ]
    rows.append({"image": "sweep", "frame": 50, "status": "no_gland"})
    write_markups(tmp_path / "t.mrk.json", Markups(["=a", "b"], TARGETS), ["", ""])
    axes = np.diag([-0.9, 1.1, 2.0])
    grid = Grid((60, 40, 20), from_matvec(axes, SHIFT - axes @ [30, 20, 10]))
    write_volume(tmp_path / "us.nii.gz", Volume(np.ones(grid.shape, "f"), grid))
    return {
        "ckpt": basis_run,
        "image": patients / "case0" / "mr.nii.gz",
        "gland": patients / "case0" / "gland.nii.gz",
        "points": write_table(tmp_path / "points.csv", rows),
        "targets": tmp_path / "t.mrk.json",
        "sweep": tmp_path / "us.nii.gz",
        "output": tmp_path / "fit",
    }


def test_csv_markups_transforms_and_image_all_agree(options):
    assert main(flags(**options)) == 0
    folder = options["output"]
    rows = read_rows(folder / "targets.csv")
    moved = np.array([[float(row[f"{axis}_mm"]) for axis in "ras"] for row in rows])
    assert [row["label"] for row in rows] == ["'=a", "b"]
    np.testing.assert_allclose(moved, truth(TARGETS), atol=1.0)
    np.testing.assert_allclose(read_markups(folder / "targets.mrk.json").points, moved, atol=1e-3)
    there, back = (
        sitk.ReadTransform(folder / f"{name}.h5")
        for name in ("mr_to_ultrasound", "ultrasound_to_mr")
    )
    for before, after in zip(TARGETS * LPS_SIGNS, moved * LPS_SIGNS, strict=True):
        np.testing.assert_allclose(there.TransformPoint(before), after, atol=1e-3)
        np.testing.assert_allclose(back.TransformPoint(after), before, atol=0.02)
    by_itk = sitk.Resample(sitk.ReadImage(options["image"]), sitk.ReadImage(options["sweep"]), back)
    ours = read_volume(folder / "mr_in_ultrasound.nii.gz").array
    core = (slice(10, -10), slice(5, -5), slice(3, -3))
    np.testing.assert_allclose(ours[core], sitk.GetArrayFromImage(by_itk).T[core], atol=0.05)


def test_a_target_in_the_wrong_frame_is_refused(options, tmp_path, capsys):
    rows = [dict(zip(("r_mm", "a_mm", "s_mm"), TARGETS[0] * LPS_SIGNS, strict=True))]
    options["targets"] = write_table(tmp_path / "t.csv", rows)
    assert "outside the gland" in refusal(main, capsys, **options)
    assert not options["output"].exists()


def test_the_evaluation_shows_the_model_beating_rigid(basis_run, patients, tmp_path):
    assert (
        eval_fit.main(flags(ckpt=basis_run, glands=patients, simulations=4, output=tmp_path)) == 0
    )
    methods = json.loads((tmp_path / "metrics.json").read_text())["methods"]
    assert methods["Motion model"]["median_mm"] < methods["Rigid"]["median_mm"] < 1.5
