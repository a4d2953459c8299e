import csv
import io
import json

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_tools.commands.flags import parse_flags
from data_tools.errors import InputError
from data_tools.io.tables import read_table
from data_tools.io.text import read_numbers
from data_tools.markups import Markups, read_markups, write_markups
from data_tools.reporting.tables import write_csv
from data_tools.settings import Execution
from tests.helpers import read_rows


@given(
    value=st.floats(-999, 999).map(lambda value: round(value, 2)),
    delimiter=st.sampled_from(",;\t"),
    mark=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    above=st.sampled_from(["", "Export, 3 May\n\n", "sep=;\n"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    header=st.sampled_from([["image", "spacing_mm"], [" IMAGE", "Spacing (mm) "]]),
)
def test_a_table_reads_the_same_however_saved(
    tmp_path_factory, value, delimiter, mark, encoding, above, ending, header
):
    text, folder = io.StringIO(), tmp_path_factory.mktemp("table")
    rows = [header, ["", ""], ["scans\\é, 1.png", str(value).replace(".", mark)], []]
    csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows(rows)
    (folder / "t.csv").write_bytes((above + text.getvalue()).encode(encoding))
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


def test_markups_are_written_in_lps_which_is_also_the_schemas_default(tmp_path):
    path = tmp_path / "p.mrk.json"
    write_markups(path, Markups(["a"], np.array([[1.0, 2, 3]])), [""])
    content = json.loads(path.read_text())
    assert content["markups"][0]["controlPoints"][0]["position"] == [-1, -2, 3]
    assert read_markups(path).points.tolist() == [[1, 2, 3]]
    del content["markups"][0]["coordinateSystem"]
    path.write_text(json.dumps(content))
    assert read_markups(path).points.tolist() == [[1, 2, 3]]
    content["markups"][0]["coordinateSystem"] = "IJK"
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


def test_a_workbook_is_read_from_the_one_sheet_that_has_the_table(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    for cells in (["Study"], [], ["Patient", "image", "x1"], ["007", "côté.png", 1.234]):
        (book["Frames"] if "Frames" in book else book.create_sheet("Frames")).append(cells)
    book.save(tmp_path / "t.xlsx")
    (row,) = read_table(tmp_path / "t.xlsx", ["image"])
    assert (row.line, row.text("patient"), row.text("image")) == (4, "007", "côté.png")
    assert row.number("x1") == 1.234
    book.copy_worksheet(book["Frames"])
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="sheets Frames, Frames Copy"):
        read_table(tmp_path / "t.xlsx", ["image"])


@pytest.mark.parametrize(("name", "kind"), [("m.nii.gz", "a NIfTI image"), ("m.csv", "binary")])
def test_what_is_no_table_is_named_for_what_it_is(tmp_path, name, kind):
    (tmp_path / name).write_bytes(bytes(range(256)))
    with pytest.raises(InputError, match=kind):
        read_table(tmp_path / name, ["image"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_flag_files_read_the_same_from_any_editor(tmp_path, encoding):
    inner, outer = tmp_path / "größe.flags", tmp_path / "outer.flags"
    inner.write_bytes("--gpus=7\r\n# größe\r\n--xla=on \r\n".encode(encoding))
    outer.write_bytes(f"--flagfile={inner}\r\n--gpus=3".encode(encoding))
    assert parse_flags([Execution], ["--flagfile", str(outer)]) == [Execution(gpus=3, xla="on")]
    inner.write_text(f"--flagfile={outer}")
    with pytest.raises(InputError, match="includes itself"):
        parse_flags([Execution], [f"--flagfile={outer}"])


@pytest.mark.parametrize(
    "text", ["1.5 -2 3", "1.5,-2,3\n", "(1.5, -2, 3)", "1,5; -2; 3", "1,5 -2 3"]
)
def test_three_numbers_read_the_same_however_typed(tmp_path, text):
    (tmp_path / "centre.txt").write_text(text)
    assert read_numbers(tmp_path / "centre.txt", 3, "a position").tolist() == [1.5, -2, 3]
    (tmp_path / "centre.txt").write_text("1,5,-2,3")
    with pytest.raises(InputError, match="3 finite numbers"):
        read_numbers(tmp_path / "centre.txt", 3, "a position")
