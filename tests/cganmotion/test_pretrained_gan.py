import json
import subprocess
import sys
import tarfile

import h5py
import numpy as np
import pytest

from cganmotion.commands import eval_cgan, sample_motion, train_basis, train_cgan
from cganmotion.loading import load_model
from cganmotion.runs import GanRun
from data_tools.io.provenance import NOTICE
from data_tools.motion.conversion import convert_motion
from data_tools.motion.sources import SourceSettings
from data_tools.motion_records import MotionGrids
from data_tools.phantoms.cohort import MECHANICS, write_anatomy
from data_tools.phantoms.mr import ScannedPelvis
from data_tools.simulation.cohort import simulate_cohort
from data_tools.simulation.pelvis import build_pelvis
from data_tools.volumes import write_volume
from tests.helpers import ROOT, flags, refusal

GRIDS = MotionGrids(fov_mm=80)


@pytest.fixture(scope="module")
def scanned(tmp_path_factory):
    """A phantom that it has not seen, and its MR's file."""
    phantom = ScannedPelvis(rng := np.random.default_rng(0))
    write_volume(path := tmp_path_factory.mktemp("scanned") / "mr.nii.gz", phantom.scan(rng))
    return phantom, path


def simulated(folder):
    """Records of the patients in `folder / "scans"`."""
    simulate_cohort(folder / "scans", folder / "simulated", 14, MECHANICS, jobs=1)
    source = SourceSettings(mesh_units="m", mesh_frame="ras")
    return convert_motion(folder / "simulated", folder / "records", GRIDS, source)


@pytest.fixture(scope="module")
def plain_records(tmp_path_factory):
    write_anatomy((folder := tmp_path_factory.mktemp("plain")) / "scans", 4)
    return simulated(folder)


def assert_beats_its_baselines(records, folder, monkeypatch):
    monkeypatch.chdir(folder)
    given = flags(ckpt="pretrained", data=records.folder, samples=300, swap_images=True)
    assert eval_cgan.main(given) == 0
    models = json.loads((folder / "evaluation/metrics.json").read_text())["models"]
    for other in ("Population PCA", "Our GAN, another's MR"):
        for error in ("generalisability_mm", "specificity_mm"):
            assert models["Our GAN"][error]["mean"] < models[other][error]["mean"] - 0.1


def test_it_needs_no_checkpoint_no_cache_and_no_tensorflow(scanned, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    given = flags(image=scanned[1], output="fields.h5")
    command = [sys.executable, "-X", "importtime", ROOT / "bin/sample_motion", *given]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "tensorflow" not in done.stderr and f"pretrained: {NOTICE}" in done.stderr
    assert "--centre_mm" in done.stderr
    with h5py.File(tmp_path / "fields.h5") as file:
        assert file.attrs["synthetic"] and file["displacement"].shape == (10, 16, 16, 16, 3)
    assert not (tmp_path / "cache/prostate-biopsy-models/onnx").exists()


def test_the_motion_stays_with_the_rectum_wherever_the_cube_is_put(scanned, tmp_path):
    phantom, path = scanned
    probe = build_pelvis(phantom.gland(), MECHANICS.nodes).probe
    for shift in ([0, 0, 0], [0, -10, 0], [-6, 0, 0], [6, -5, 0]):
        centre = ",".join(map(str, phantom.anatomy.centre + shift))
        given = flags(image=path, output=tmp_path / "fields.h5", centre_mm=centre, summary=True)
        assert sample_motion.main([*given, "--samples=100"]) == 0
        with h5py.File(tmp_path / "fields.h5") as file:
            # Seen from above, the tissue that moves most is the rectum's, which the cube may cut.
            spread = np.reshape(file["spread"], (16, 16, 16, -1)).mean(axis=(2, 3))
            rectum = np.argwhere(spread > 0.9 * spread.max())
            corner = file["affine"][:2, 3]
        x, y = (corner + GRIDS.field_mm * rectum).T
        assert abs(x.mean() - probe[0]) < 3 and abs(y.max() - (probe[1] + 11)) < 5


def test_its_graph_and_its_keras_weights_are_one_model(scanned):
    mr = scanned[0].scan(np.random.default_rng(1))
    each = (load_model("pretrained", samples).sample(mr, 3) for samples in (3, None))
    np.testing.assert_allclose(*([one.array for one in fields] for fields in each), atol=0.05)


def test_it_beats_its_baselines_on_plain_phantoms(plain_records, tmp_path, monkeypatch):
    assert_beats_its_baselines(plain_records, tmp_path, monkeypatch)


def test_it_beats_its_baselines_on_real_scans(outside_data, tmp_path, monkeypatch):
    for path in sorted((outside_data / "data/prostate_motion").glob("*.tar.xz"))[::5]:
        with tarfile.open(path) as archive:
            scans = (one for one in archive if one.name.endswith(".nii.gz"))
            archive.extractall(tmp_path / "scans", scans, filter="data")
    assert_beats_its_baselines(simulated(tmp_path), tmp_path, monkeypatch)


def test_a_run_can_start_from_it(plain_records, tmp_path):
    values = {"flagfile": ROOT / "prostate_cpu.flags", "conditioner_channels": 8, "steps": 1}
    given = flags(**values, data=plain_records.folder, folds=1, run_dir=tmp_path)
    assert train_cgan.main([*given, "--init_from=pretrained", "--learning_rate=0"]) == 0
    assert GanRun.open(tmp_path).inherited.folder == "pretrained"
    samplers = (load_model(one).samplers[0] for one in (tmp_path, "pretrained"))
    kernels = ([net.get_weights()[0] for net in one.networks.values()] for one in samplers)
    np.testing.assert_equal(*kernels)


def test_what_is_not_shipped_is_named(plain_records, capsys, tmp_path):
    assert "Pass yours as --data" in refusal(eval_cgan.main, capsys, ckpt="pretrained")
    values = {"data": plain_records.folder, "folds": 1, "run_dir": tmp_path}
    message = refusal(train_basis.main, capsys, **values, init_from="pretrained")
    assert "no basis model is shipped" in message
