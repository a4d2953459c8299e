import numpy as np
import pytest
from scipy import ndimage

from data_tools.geometry import Volume
from data_tools.motion_records import MotionGrids, MotionRecords
from data_tools.phantoms import varied
from data_tools.phantoms.anatomy import MR_STREAM
from data_tools.phantoms.cohort import MECHANICS
from data_tools.phantoms.mr import ScannedPelvis
from data_tools.simulation.pelvis import build_pelvis


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder = tmp_path_factory.mktemp("varied") / "records"
    varied.write_varied_records(folder, MotionGrids(fov_mm=80), MECHANICS, phantoms=1)
    return MotionRecords(folder)


@pytest.mark.parametrize("seed", range(3))
def test_a_scan_shows_the_gland_where_its_mask_is(seed, monkeypatch):
    phantom = ScannedPelvis(rng := np.random.default_rng(seed))
    phantom.has_coil = False
    monkeypatch.setattr(phantom, "_surroundings", lambda points, _: np.zeros(points.shape[:3]))
    monkeypatch.setattr(phantom, "_paint_rectum", lambda *_: None)
    scan = phantom.scan(rng)
    masked = phantom.gland().at(scan.grid.points(), outside=0.0) > 0.5
    shown = scan.array > 0.1 * np.median(scan.array[masked])
    assert shown[masked].mean() > 0.99
    assert ndimage.distance_transform_edt(~masked)[shown].max() < 3


def test_a_phantoms_scans_hold_one_motion_each_on_its_own_cube(records):
    assert records.synthetic and len(records.patients) == varied.SCANS
    assert np.ptp(list(records.centres.values()), axis=0).max() > 10
    gland = ScannedPelvis(np.random.default_rng([MR_STREAM, 0])).gland()
    pelvis = build_pelvis(gland, MECHANICS.nodes)
    moved = []
    for name in records.patients:
        fields = [Volume(one, records.field_grid(name)) for one in records.fields(name)]
        moved.append([one.at(pelvis.probe + np.array([[0, 20, 0], [8, 35, 5]])) for one in fields])
    assert np.std(moved, axis=0).mean() < 0.05 * np.std(moved, axis=1).mean()


def test_few_simulations_give_the_mean_motion_of_many(records):
    """At the rectal wall, the tissue moves to the head as the probe does, by 0 mm on average."""
    heights = records.fields(records.patients[0])[..., 2].reshape(varied.SIMULATIONS, -1)
    at_wall = heights[:, heights.std(axis=0).argmax()]
    assert at_wall.std() > 3 and abs(at_wall.mean()) < 0.1
