import csv
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_tools.errors import InputError
from data_tools.io.tables import read_table
from data_tools.markups import Markups, read_markups, write_markups
from data_tools.reporting.tables import write_csv
from tests.helpers import read_rows


@given(
    value=st.floats(-999, 999).map(lambda value: round(value, 2)),
    delimiter=st.sampled_from(",;\t"),
    mark=st.sampled_from(".,"),
    above=st.sampled_from(["", "\ufeff", "Export, 3 May\n\n", "sep=;\n"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    header=st.sampled_from([["image", "spacing_mm"], [" IMAGE", "Spacing (mm) "]]),
)
def test_a_table_reads_the_same_however_saved(
    tmp_path_factory, value, delimiter, mark, above, ending, header
):
    text, folder = io.StringIO(), tmp_path_factory.mktemp("table")
    rows = [header, ["", ""], ["scans\\é, 1.png", str(value).replace(".", mark)], []]
    csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows(rows)
    (folder / "t.csv").write_bytes((above + text.getvalue()).encode())
    (row,) = read_table(folder / "t.csv", ["image"])
    assert (row.path("image"), row.number("spacing_mm")) == (folder / "scans" / "é, 1.png", value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('a,b\n"1,234",2.5', "decimal or thousands"),
        ("a;b\n1.234;2,5", "decimal or thousands"),
        ("a,b\n1,5,2,5", "more cells"),
        ("a,b\nnan,1", "not a number"),
        ("a,A\n1,2", "more than one column"),
        ("b,c\n1,2", "no header row"),
    ],
)
def test_ambiguous_tables_name_the_cause(tmp_path, text, cause):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_table(tmp_path / "t.csv", ["a"])[0].number("a")


def test_a_windows_path_from_another_machine_is_found_by_its_end(tmp_path):
    (tmp_path / "scans").mkdir()
    (tmp_path / "scans" / "a.png").touch()
    (tmp_path / "t.csv").write_text("image\nC:\\Users\\me\\scans\\a.png")
    assert read_table(tmp_path / "t.csv", ["image"])[0].path("image") == tmp_path / "scans/a.png"


def test_written_names_stay_text_and_numbers_stay_numbers(tmp_path):
    write_csv(tmp_path / "t.csv", [{"name": "=1+1", "x": -1.5}])
    assert read_rows(tmp_path / "t.csv") == [{"name": "'=1+1", "x": "-1.5"}]


@pytest.mark.parametrize(("frame", "x"), [("RAS", 1), ("0", 1), ("LPS", -1)])
def test_fcsv_is_read_in_the_frame_it_declares(tmp_path, frame, x):
    (tmp_path / "p.fcsv").write_text(f"# CoordinateSystem = {frame}\nid,1,2,3,0,0,0,1,1,1,0,a,,\n")
    assert read_markups(tmp_path / "p.fcsv").points.tolist() == [[x, 2 * x, 3]]


def test_markups_are_written_in_lps_and_need_a_declared_frame(tmp_path):
    path = tmp_path / "p.mrk.json"
    write_markups(path, Markups(["a"], np.array([[1.0, 2, 3]])), [""])
    content = json.loads(path.read_text())
    assert content["markups"][0]["controlPoints"][0]["position"] == [-1, -2, 3]
    assert read_markups(path).points.tolist() == [[1, 2, 3]]
    del content["markups"][0]["coordinateSystem"]
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match="coordinate system"):
        read_markups(path)


def test_slicers_own_files(outside_data):
    lists = (p for p in (outside_data / "formats/slicer").iterdir() if p.suffix != ".nrrd")
    found = {path.name: read_markups(path).points for path in lists}
    gorilla = "slicermorph_Gorilla_template_LM1"
    np.testing.assert_allclose(found[f"{gorilla}.json"], found[f"{gorilla}.fcsv"], atol=1e-3)
    np.testing.assert_allclose(
        found["perklab_Anchor_Fids.fcsv"][0], [-42.311, 0, 42.689], atol=1e-3
    )
    np.testing.assert_allclose(found["slicermorph_4074_S_lm1.fcsv"][0, 0], 10.2321648)
