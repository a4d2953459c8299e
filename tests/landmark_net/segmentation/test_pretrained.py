import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from cganmotion.commands import fit_motion
from cganmotion.fitting.boundary import Boundary
from cganmotion.fitting.calibration import Calibration
from cganmotion.fitting.prior import PatientMotion
from cganmotion.fitting.result import attempt
from cganmotion.surface import smooth_gland
from data_tools.geometry import Grid, Volume
from data_tools.io.provenance import NOTICE, Provenance
from data_tools.markups import read_markups
from data_tools.phantoms.unseen import write_unseen
from data_tools.volumes import read_volume, write_volume
from landmark_net.segmentation.cases import generated_cases
from landmark_net.segmentation.glands import dice
from landmark_net.segmentation.inference import Segmenter, VolumeSegmenter
from tests.helpers import ROOT, flags, read_rows, refusal


@pytest.fixture(scope="module")
def case():
    return next(generated_cases(1))


@pytest.fixture(scope="module")
def phantom(tmp_path_factory):
    truth = write_unseen(folder := tmp_path_factory.mktemp("unseen") / "phantom")
    names = {"gland": "gland.nii.gz", "sweep": "sweep.nii.gz", "targets": "targets.mrk.json"}
    return {flag: folder / name for flag, name in names.items()}, truth


def test_it_needs_no_checkpoint_no_cache_and_no_tensorflow(case, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_volume(tmp_path / "sweep.nii.gz", case.image)
    given = flags(input="sweep.nii.gz", output="gland.nii.gz")
    command = [sys.executable, "-X", "importtime", ROOT / "bin/segment_gland", *given]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "tensorflow" not in done.stderr and f"pretrained: {NOTICE}" in done.stderr
    assert dice(read_volume(tmp_path / "gland.nii.gz").array, case.gland.array) > 0.9
    assert Provenance.of(tmp_path / "gland.nii.gz").synthetic
    assert not (tmp_path / "cache/prostate-biopsy-models/onnx").exists()


def test_its_graph_and_its_keras_weights_are_one_model(case):
    shipped = Segmenter()
    in_keras = VolumeSegmenter(shipped.network.predict_on_batch)
    masks = [one.segment(case.image).mask(case.image.grid).array for one in (shipped, in_keras)]
    assert dice(*masks) > 0.999


def test_volumes_that_are_the_wrong_way_round_are_refused(case):
    segmenter, image = Segmenter(), case.image
    assert not segmenter.segment(image).refusal
    assert "upside down" in segmenter.segment(image.scaled((1, -1, 1))).refusal
    turned = Grid(image.grid.shape, image.grid.affine[[2, 1, 0, 3]])
    assert "sliced the wrong way" in segmenter.segment(Volume(image.array, turned)).refusal


def test_a_stack_of_fetal_heads_is_refused(outside_data):
    paths = sorted((outside_data / "data/hc18/images").glob("*.png"))
    frames = np.array([Image.open(one).convert("L").resize((200, 135)) for one in paths[:60]])
    grid = Grid(frames.shape[::-1], np.diag([-0.5, -0.5, 1, 1]))
    assert len(frames) == 60 and Segmenter().segment(Volume(frames.T, grid)).refusal


def test_one_command_goes_from_a_raw_sweep_to_targets_and_its_mask_fits_again(phantom, tmp_path):
    given, truth = phantom
    assert fit_motion.main(flags(**given, output=tmp_path / "fit")) == 0
    moved = read_markups(tmp_path / "fit/targets.mrk.json").points
    assert np.linalg.norm(moved - truth, axis=1).max() < 3
    kept = tmp_path / "fit/ultrasound_gland.nii.gz"
    assert fit_motion.main(flags(**given, points=kept, output=tmp_path / "again")) == 0
    first, second = (read_rows(tmp_path / name / "targets.csv") for name in ("fit", "again"))
    assert first == second and first[0]["synthetic"] == "True"


def test_a_sweep_that_the_segmenter_refuses_is_not_fitted(phantom, tmp_path, capsys):
    given, _ = phantom
    write_volume(wrong := tmp_path / "wrong.nii.gz", read_volume(given["sweep"]).scaled((1, -1, 1)))
    values = given | {"sweep": wrong, "output": tmp_path / "fit"}
    assert "upside down" in refusal(fit_motion.main, capsys, **values)
    assert not (tmp_path / "fit/targets.csv").exists()


def test_a_less_sure_segmenter_widens_every_ellipsoid(phantom):
    given, _ = phantom
    gland = read_volume(given["gland"])
    motion, targets = PatientMotion.from_gland(smooth_gland(gland)), read_markups(given["targets"])

    def covariances(expected_dice):
        marks = Provenance(detected=True, expected_dice=expected_dice)
        boundary = Boundary.from_mask(gland, None, marks)
        return attempt(motion, boundary, Calibration()).covariances(targets.points)

    # Two spheres with a Dice of 0.85 lie a tenth of their radius apart, on average.
    added = np.tile((0.1 * motion.radius_mm) ** 2 * np.eye(3), (2, 1, 1))
    np.testing.assert_allclose(covariances(0.85) - covariances(1.0), added, atol=1e-6)
