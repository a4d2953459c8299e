import numpy as np
import pytest
from PIL import Image

from data_tools.commands.convert_ultrasound import main
from data_tools.geometry import Grid
from data_tools.io.tables import read_table
from data_tools.markups import Markups, write_markups
from data_tools.sweeps import read_sweep, row_spacing
from data_tools.ultrasound.annotations import read_annotations
from data_tools.ultrasound.contours import OUTLINE_RAYS, POINT_COLUMNS, RAYS, landmarks_of
from data_tools.ultrasound.records import UltrasoundRecords
from data_tools.volumes import write_volume
from tests.helpers import blob, ellipsoid, flags, point_cells, refusal, ring_rows, write_table


def options(folder, rows):
    table = write_table(folder / "t.csv", rows)
    return {"input": table, "output": folder / "out", "size": 64, "spacing_mm": 1}


def converted(folder, rows):
    assert main(flags(**options(folder, rows))) == 0
    records = UltrasoundRecords(folder / "out")
    return records.frames(records.patients)


def points_of(row):
    return np.array([row[column] for column in POINT_COLUMNS]).reshape(6, 2)


def test_a_mask_on_unequal_pixels_gives_rays_sixty_degrees_apart_in_mm(tmp_path):
    y, x = np.indices((101, 201))
    disc = np.uint8(255 * (np.hypot((x - 100) * 0.25, (y - 50) * 0.5) < 20))
    Image.fromarray(disc).save(tmp_path / "a.png")
    row = {"patient": "p", "image": "a.png", "mask": "a.png"}
    (frame,) = converted(tmp_path, [row | {"spacing_x_mm": 0.25, "spacing_y_mm": 0.5}])
    np.testing.assert_allclose(frame.points, 31.5 + 20 * RAYS, atol=0.3)
    np.testing.assert_allclose(frame.outline, 31.5 + 20 * OUTLINE_RAYS, atol=0.3)


def test_markups_and_a_mask_on_another_grid_agree_in_a_ras_volume(tmp_path):
    grid = Grid((80, 80, 5), np.diag([0.7, 0.7, 2, 1]))
    write_volume(tmp_path / "us.nii", blob(grid, grid.centre))
    write_volume(tmp_path / "m.nii", ellipsoid(Grid.cube(grid.centre, 100, 0.4), grid.centre, 15))
    points = grid.centre + np.column_stack([-15 * RAYS, np.zeros(6)])  # Posterior first.
    write_markups(tmp_path / "p.mrk.json", Markups(list("123456"), points), [""] * 6)
    row = {"patient": "p", "image": "us.nii"}
    frames = converted(tmp_path, [row | {"markups": "p.mrk.json"}, row | {"mask": "m.nii"}])
    assert [frame.frame for frame in frames] == [2, 0, 1, 2, 3, 4]
    np.testing.assert_allclose(frames[0].points, 31.5 + 15 * RAYS, atol=1e-3)
    assert [frame.outline is None for frame in frames] == [True] + [False] * 5
    np.testing.assert_allclose(frames[3].points, frames[0].points, atol=0.5)


def test_bad_rows_are_all_reported_and_nothing_is_written(tmp_path, capsys):
    rows = ring_rows(tmp_path, 5)
    rows[0] |= point_cells(points_of(rows[0])[[0, 2, 1, 3, 4, 5]])
    rows[1] |= point_cells(np.roll(points_of(rows[1]), 1, axis=0))
    rows[2] |= {"x3": "?"}
    rows[3] |= {"image": "gone.png"}
    lines = refusal(main, capsys, **options(tmp_path, rows)).splitlines()
    for row, cause in ((2, "out of order"), (3, "turned"), (4, "x3 is '?'"), (5, "no such file")):
        assert any(f"row {row}" in line and cause in line for line in lines)
    assert not (tmp_path / "out").exists()


def test_a_landmark_lost_by_cropping_is_reported_and_kept(tmp_path, capsys):
    rows = ring_rows(tmp_path, 1)
    rows[1] |= {"x2": 1}
    assert [frame.image for frame in converted(tmp_path, rows)] == ["0_0.png", "0_1.png"]
    assert "row 3, frame 0: landmark 2 is lost by cropping" in capsys.readouterr().err


def test_one_patient_spelt_two_ways_is_refused(tmp_path, capsys):
    rows = ring_rows(tmp_path, 1)
    rows[1] |= {"patient": "P0"}
    assert "also spelt" in refusal(main, capsys, **options(tmp_path, rows))


def test_the_mask_rule_gives_hc18s_points(outside_data):
    folder = outside_data / "data" / "hc18"
    masks, given = (read_table(folder / name, ["image"]) for name in ("masks.csv", "landmarks.csv"))
    for mask, row in list(zip(masks, given, strict=True))[::25]:
        sweep = read_sweep(row.path("image"), row_spacing(row))
        expected = read_annotations(row, sweep)[0]
        assert landmarks_of(read_annotations(mask, sweep)[0]) == pytest.approx(expected, abs=0.75)
