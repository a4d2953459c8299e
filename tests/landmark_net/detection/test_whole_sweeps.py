from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_tools.geometry import Grid
from data_tools.sweeps import Sweep
from data_tools.ultrasound.contours import RAYS
from landmark_net.detection.detections import Detection
from landmark_net.detection.inference import FrameDetector
from landmark_net.detection.whole_sweeps import as_one_gland

HEIGHTS = np.arange(-35.0, 36)
SWEEP = Sweep(np.zeros((71, 2, 2)), 0.5, Grid((2, 2, 71), np.diag([-0.5, -0.5, 1, 1])))


def seen(radius_mm, peaks=0.5, in_view=True):
    points = 100 + 2 * radius_mm * RAYS
    return Detection.of(points, points, np.ones(6) * peaks, 0.5, np.full(6, True) & in_view)


def ball(radius=20.5, heights=HEIGHTS):
    return [seen(np.sqrt(radius**2 - z**2)) if abs(z) < radius else seen(9, 0.01) for z in heights]


def as_one(detections, sweep=SWEEP):
    return as_one_gland([(sweep, frame) for frame in range(len(detections))], detections)


def statuses(detections):
    return [one.status for one in detections]


@given(st.floats(12, 30), st.sampled_from([0.5, 1, 2, 5, -1]))
def test_a_gland_that_was_seen_well_is_left_as_it_is(radius, step):
    heights = np.arange(-35, 35, abs(step))
    grid = Grid((2, 2, len(heights)), np.diag([-0.5, -0.5, step, 1]))
    detections = ball(radius, heights)
    assert as_one(detections, Sweep(np.zeros(grid.shape).T, 0.5, grid)) == detections


@pytest.mark.parametrize("sweep", [SWEEP, replace(SWEEP, grid=None)], ids=["placed", "loop"])
def test_stray_landmarks_and_lost_frames_are_mended_and_marked(sweep):
    true, detections = ball(), ball()
    for frame in (30, 31):
        detections[frame] = seen(np.where(np.arange(6) == 3, 11, 20)[:, None])
    detections[37], detections[42] = seen(4, 0.01), seen(19.3, [0.5] * 5 + [0.01])
    assert statuses([detections[37], detections[42]]) == ["no_gland", "incomplete"]
    mended = as_one(detections, sweep)
    assert [n for n, one in enumerate(mended) if one.status == "mended"] == [30, 31, 37, 42]
    for frame in (30, 31, 37, 42):
        assert np.abs(mended[frame].points - true[frame].points).max() * 0.5 < 1
    assert mended[30].confidence.tolist() == [0.5, 0.5, 0.5, 0, 0.5, 0.5]


def test_whatever_lies_beyond_the_ends_is_no_gland():
    detections = ball()
    detections[2:5] = [seen(15)] * 3  # Apart from the gland.
    detections[52:] = [seen(11)] * 19  # Joined to its base, as the bladder's neck is.
    found = HEIGHTS[np.isin(statuses(as_one(detections)), ["ok", "mended"])]
    assert found.min() == -20 and 18 <= found.max() <= 23.5


def test_a_tip_that_the_detector_lost_is_closed_from_the_taper_and_marked():
    true, detections = ball(), ball()
    detections[:22] = [seen(9, 0.01)] * 22
    closed = as_one(detections)
    assert statuses(closed[:14]) == ["no_gland"] * 14 and statuses(closed[17:22]) == ["mended"] * 5
    for frame in range(18, 22):
        # It errs on the small side, so that no frame beyond the tip gets a gland.
        found, real = (np.ptp(one[frame].points[:, 1]) / 4 for one in (closed, true))
        assert real - 3 < found < real
        assert not closed[frame].confidence.any()


@given(st.integers(10, 60), st.integers(1, 200), st.booleans())
def test_a_pause_or_a_lifted_probe_changes_nothing(place, count, lifted):
    plain, rng = ball(), np.random.default_rng(place)
    plain[:19], plain[44] = [seen(9, 0.01)] * 19, seen(np.array([18, 18, 18, 9, 18, 18])[:, None])
    order = np.insert(np.arange(71), place + 1, [place] * count)
    extra = np.diff(order, prepend=-1) == 0
    poses = np.tile(SWEEP.grid.affine, (len(order), 1, 1))
    poses[:, 2, 3] = order + extra * rng.uniform(-0.1, 0.1, len(order)) * 1e-3
    detections = [
        seen(9, 0.01) if lifted and more else plain[n] for n, more in zip(order, extra, strict=True)
    ]
    found = np.array(as_one(detections, Sweep(np.zeros((len(order), 2, 2)), 0.5, poses=poses)))
    for one, expected in zip(found[~extra], as_one(plain), strict=True):
        assert one.status == expected.status
        np.testing.assert_allclose(one.points, expected.points, atol=0.05)
    if lifted and plain[place].status == "ok":
        assert set(statuses(found[extra])) == {"no_gland"}


@pytest.mark.parametrize("sweep", [SWEEP, replace(SWEEP, grid=None)], ids=["placed", "loop"])
def test_a_few_stray_detections_are_not_mended_into_a_gland(sweep):
    detections = [
        seen(15, 0.21 if n % 5 == 0 else 0.15) if 20 < n < 50 else seen(9, 0.01) for n in range(71)
    ]
    assert statuses(detections).count("ok") == 5
    assert set(statuses(as_one(detections, sweep))) == (
        {"no_gland"} if sweep.grid else {"no_gland", "ok"}
    )


@pytest.mark.parametrize("sweep", [SWEEP, replace(SWEEP, grid=None)], ids=["placed", "loop"])
def test_unrelated_frames_do_not_mend_each_other(sweep):
    detections = [seen(radius) for radius in np.random.default_rng(0).uniform(12, 26, 71)]
    detections[30] = seen(9, 0.01)
    assert as_one(detections, sweep) == detections


def test_a_loop_may_leave_the_gland_and_come_back():
    detections = ball() + ball()
    assert as_one(detections, Sweep(np.zeros((142, 2, 2)), 0.5)) == detections


def test_a_cropped_landmark_is_never_made_up():
    detections = ball()
    detections[33:38] = [seen(20.3, in_view=np.arange(6) != 3)] * 5
    assert statuses(as_one(detections)[32:39]) == ["ok", *["incomplete"] * 5, "ok"]


def test_a_cropped_body_still_shows_where_the_gland_ends():
    detections = ball()
    detections[25:46] = [
        replace(one, in_view=np.arange(6) != 3, status="incomplete") for one in detections[25:46]
    ]
    found = as_one(detections)
    assert statuses(found) == statuses(detections) and found[35].has_outline


def test_a_faint_stretch_of_a_poor_scan_is_not_taken_for_its_end():
    heights = HEIGHTS[np.abs(HEIGHTS) < 20]
    faint = [seen(np.sqrt(400 - z**2), 0.15 if -12 < z < 9 else 0.22) for z in heights]
    assert statuses(faint).count("no_gland") == 20
    assert set(statuses(as_one(ball()[:15] + faint + ball()[56:]))[15:54]) == {"ok", "mended"}


def test_a_detector_mends_a_sweep_and_marks_the_frames_that_have_no_pose(monkeypatch):
    detections, poses = ball(), np.tile(np.eye(4), (71, 1, 1))
    detections[37], poses[:, 2, 3], poses[25] = seen(4, 0.01), HEIGHTS, np.nan
    monkeypatch.setattr(FrameDetector, "detect", lambda _, sweep, frame: detections[frame])
    found = FrameDetector(None, None, 1).detect_sweep(replace(SWEEP, grid=None, poses=poses))
    assert statuses([found[25], found[26], found[37]]) == ["untracked", "ok", "mended"]
