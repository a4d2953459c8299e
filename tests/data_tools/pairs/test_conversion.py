import shutil

import h5py
import nibabel as nib
import numpy as np
import pytest

from data_tools.commands.convert_pairs import main
from data_tools.errors import InputError
from data_tools.markups import Markups, read_markups, write_markups
from data_tools.pairs.table import read_pairs
from data_tools.volumes import read_volume
from tests.glands import write_stacked_pair
from tests.helpers import flags, read_rows, refusal, write_table


def converted(tmp_path, **options):
    options = {"input": tmp_path / "in", "output": tmp_path / "out", "axes": "PLS"} | options
    assert main(flags(**options)) == 0
    return read_pairs(tmp_path / "out/pairs.csv")


def assert_placed(pair, truth):
    found = (pair.mr, pair.mr_landmarks), (pair.ultrasound, pair.ultrasound_landmarks)
    for (image, landmarks), offsets in zip(found, truth, strict=True):
        np.testing.assert_allclose(landmarks - read_volume(image).grid.centre, offsets, atol=0.4)


@pytest.mark.parametrize(
    ("scans", "options"),
    [
        (("moving", "fixed"), {}),
        (("mr", "us"), {}),
        (("fixed", "moving"), {"moving": "ultrasound"}),
    ],
)
def test_each_layout_is_placed_by_its_true_axes(tmp_path, scans, options):
    splits = {"train": 0, "val": 1}
    truths = [write_stacked_pair(tmp_path / "in" / s, "a", n, scans) for s, n in splits.items()]
    pairs = converted(tmp_path, **options)
    assert [pair.name for pair in pairs] == ["train/a", "val/a"]
    for pair, truth in zip(pairs, truths, strict=True):
        assert_placed(pair, truth)
    assert list(read_rows(tmp_path / "out/ultrasound.csv")[0]) == ["patient", "image", "mask"]
    assert len(list((tmp_path / "out/preview").glob("*.png"))) == 2


def test_hdf5_needs_a_spacing(tmp_path, capsys):
    truth = write_stacked_pair(tmp_path / "nifti", "a", 0)
    (tmp_path / "in").mkdir()
    for path in (tmp_path / "nifti").glob("*/a.nii.gz"):
        with h5py.File(tmp_path / "in" / f"{path.parent.name}.h5", "w") as file:
            file["a"] = nib.load(path).get_fdata()
    options = {"input": tmp_path / "in", "output": tmp_path / "out", "axes": "PLS"}
    assert "--spacing_mm" in refusal(main, capsys, **options)
    assert_placed(*converted(tmp_path, spacing_mm=1.6), truth)


def test_pairs_that_share_an_mr_share_a_patient(tmp_path, capsys):
    for name, seed in (("a", 0), ("b", 1), ("c", 0)):
        write_stacked_pair(tmp_path / "in", name, seed)
    assert [pair.patient for pair in converted(tmp_path)] == ["a", "b", "a"]
    table = write_table(tmp_path / "p.csv", [{"pair": one, "patient": one} for one in "abc"])
    options = {"input": tmp_path / "in", "output": tmp_path / "new", "axes": "PLS"}
    assert "same MR gland" in refusal(main, capsys, **options, patients=table)


def test_bad_axes_and_missing_files_are_named(tmp_path, capsys):
    write_stacked_pair(tmp_path / "in", "a", 0)
    options = {"input": tmp_path / "in", "output": tmp_path / "out"}
    assert "--axes is required" in refusal(main, capsys, **options)
    assert "one each of" in refusal(main, capsys, **options, axes="PAS")
    assert "states a spacing" in refusal(main, capsys, **options, axes="PLS", spacing_mm=1)
    shutil.rmtree(tmp_path / "in/fixed_labels")
    assert "a is not in fixed_labels" in refusal(main, capsys, **options, axes="PLS")
    assert not options["output"].exists()


def test_landmarks_are_paired_by_label_and_never_by_order(tmp_path):
    truth = write_stacked_pair(tmp_path / "in", "a", 0)
    converted(tmp_path)
    (path,) = (tmp_path / "out").glob("*/ultrasound_landmarks.mrk.json")
    marks = read_markups(path)
    write_markups(path, Markups(marks.labels[::-1], marks.points[::-1]), [""] * 4)
    assert_placed(*read_pairs(tmp_path / "out/pairs.csv"), truth)
    write_markups(path, Markups(list("abcd"), marks.points), [""] * 4)
    with pytest.raises(InputError, match="paired by label"):
        read_pairs(tmp_path / "out/pairs.csv")
