import json
import shutil

import meshio
import numpy as np
import pytest
import tensorflow as tf

from data_tools.commands.convert_motion import main
from data_tools.errors import InputError
from data_tools.geometry import LPS_SIGNS
from data_tools.motion.niftysim import read_displacements, read_model
from data_tools.motion_records import MotionRecords
from data_tools.volumes import read_field, write_volume
from tests.helpers import NIFTYSIM, blob, flags, oblique_grid, refusal

BLOCK = read_model(NIFTYSIM / "affine_tets" / "model.xml")
CENTRE = 1000 * BLOCK.mesh.nodes.mean(axis=0)
AFFINE = np.loadtxt(NIFTYSIM / "affine_tets" / "expected_affine.txt")


def patient(root, name="case", source="affine_tets", centre=CENTRE):
    folder = shutil.copytree(NIFTYSIM / source, root / "in" / name)
    write_volume(folder / "mr.nii.gz", blob(oblique_grid(centre), centre))
    return folder


def options(root, **changes):
    values = {"input": root / "in", "output": root / "out", "fov_mm": 30}
    return values | {"mesh_units": "m", "mesh_frame": "ras"} | changes


@pytest.mark.parametrize("layout", ["ras", "lps", "exported", "model_each"])
def test_the_field_is_niftysims_affine_in_ras_mm(tmp_path, layout):
    signs = LPS_SIGNS if layout == "lps" else np.ones(3)
    folder = patient(tmp_path, centre=signs * CENTRE)
    if layout == "exported":
        data = {"displacements": read_displacements(folder / "U.txt", BLOCK)}
        grid = meshio.Mesh(BLOCK.mesh.nodes, {"tetra": BLOCK.mesh.elements}, data)
        meshio.write(folder / "result.vtk", grid)
    if layout == "model_each":
        (folder / "model.xml").rename(folder / "a.xml")
        (folder / "U.txt").rename(folder / "a_U.txt")
    assert main(flags(**options(tmp_path, mesh_frame="lps" if layout == "lps" else "ras"))) == 0
    records = MotionRecords(tmp_path / "out")
    points = records.field_grid("case").points() * signs
    expected = (points @ AFFINE[:, :3].T + AFFINE[:, 3]) * signs
    np.testing.assert_allclose(records.fields("case"), expected[None], atol=0.001)
    preview = read_field(tmp_path / "out" / "preview" / "case_ddf.nii.gz")
    np.testing.assert_allclose(preview.array, expected, atol=0.001)
    assert preview.grid.matches(records.field_grid("case"))


def test_every_bad_file_is_reported_and_nothing_is_written(tmp_path, capsys):
    patient(tmp_path, "good")
    patient(tmp_path, "a", "diverged")
    patient(tmp_path, "b", centre=CENTRE + 300)
    (patient(tmp_path, "c") / "mr.nii.gz").write_bytes(b"not an image")
    message = refusal(main, capsys, **options(tmp_path))
    for expected in ("a/U.txt: the last", "b/model.xml: the mesh misses", "c/mr.nii.gz: cannot"):
        assert expected in message
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_wrong_units_are_named(tmp_path, capsys):
    patient(tmp_path)
    message = refusal(main, capsys, **options(tmp_path, mesh_units="mm"))
    assert "units look wrong: it fits with --mesh_units=m --mesh_frame=ras" in message


def test_skip_failed_keeps_the_good_simulations(tmp_path):
    shutil.copytree(NIFTYSIM / "diverged", patient(tmp_path) / "second")
    assert main(flags(**options(tmp_path, skip_failed=True))) == 0
    assert MotionRecords(tmp_path / "out").count("case") == 1


def test_a_given_centre_moves_the_grid(tmp_path):
    np.savetxt(patient(tmp_path) / "centre.txt", CENTRE + [4, 0, -2])
    assert main(flags(**options(tmp_path))) == 0
    np.testing.assert_allclose(MotionRecords(tmp_path / "out").centres["case"], CENTRE + [4, 0, -2])


def test_output_replaces_its_own_kind_but_never_users_files(tmp_path, capsys):
    patient(tmp_path)
    assert [main(flags(**options(tmp_path))) for _ in range(2)] == [0, 0]
    (tmp_path / "out" / "notes.txt").write_text("mine")
    assert "other files" in refusal(main, capsys, **options(tmp_path))
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


def test_tensorflow_reads_the_shards_and_the_image_is_stored_once(motion_records):
    shard = motion_records.folder / motion_records.shards["case0"].file
    examples = [tf.train.Example.FromString(x.numpy()) for x in tf.data.TFRecordDataset(str(shard))]
    names = [sorted(example.features.feature) for example in examples]
    assert names == [["affine", "image"]] + [["field"]] * 10


def test_damaged_truncated_and_newer_records_are_refused(motion_records, tmp_path):
    folder = shutil.copytree(motion_records.folder, tmp_path / "copy")
    shard = folder / motion_records.shards["case0"].file
    data = shard.read_bytes()
    shard.write_bytes(data[:-100] + bytes(100))
    with pytest.raises(InputError, match="record 10 is damaged"):
        MotionRecords(folder).fields("case0")
    shard.write_bytes(data[:-100])
    with pytest.raises(InputError, match="truncated"):
        MotionRecords(folder)
    (folder / "manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="newer"):
        MotionRecords(folder)
