import nrrd
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from PIL import Image
from scipy.spatial.transform import Rotation

from data_tools.errors import InputError
from data_tools.io.frames import by_number_in_name
from data_tools.settings import SweepGeometry
from data_tools.sweeps import read_placed_sweep, read_sweep
from tests.formats import write_plus

FRAMES = np.random.default_rng(0).integers(0, 255, (4, 30, 40), np.uint8)
PARALLEL = {"frame_step_mm": -2.5, "patient_right_on": "left"}


def rigid(rng):
    return from_matvec(Rotation.random(rng=rng).as_matrix(), rng.normal(0, 50, 3))


@given(st.integers(0, 2**31), st.sampled_from(["a.igs.mha", "a.igs.nrrd"]))
def test_a_tracked_pixel_goes_through_probe_tracker_and_reference(tmp_path_factory, seed, name):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("plus")
    probe, reference = ([rigid(rng) for _ in FRAMES] for _ in "12")
    calibration = rigid(rng) @ np.diag([0.2, 0.3, 0.2, 1])
    np.savetxt(folder / "calibration.txt", calibration)
    path = write_plus(
        folder / name,
        FRAMES,
        ProbeToTrackerTransform=probe,
        ReferenceToTrackerTransform=reference,
        ReferenceToTrackerTransformStatus=["OK", "INVALID", "OK", "OK"],
        ImageStatus=["OK", "OK", "OK", "INVALID"],
    )
    given = {"image_to_probe": folder / "calibration.txt", "device_axes": "LPS"}
    sweep = read_placed_sweep(path, SweepGeometry(**given))
    found = np.array([sweep.to_mm(np.array([7.0, 9]), frame) for frame in range(4)])
    for k in (0, 2):
        expected = apply_affine(np.linalg.inv(reference[k]) @ probe[k] @ calibration, [7, 9, 0])
        np.testing.assert_allclose(found[k], expected * [-1, -1, 1], atol=1e-6)
    assert np.isnan(found[[1, 3]]).all() and sweep.spacing == pytest.approx([0.2, 0.3])
    np.testing.assert_array_equal(sweep.frames, FRAMES)
    for changes, asked in (
        ({"device_axes": None}, "--device_axes"),
        ({"image_to_probe": None, "spacing_mm": 0.2, **PARALLEL}, "--image_to_probe"),
        ({"device_axes": "LAS"}, "would mirror"),
        (PARALLEL, "leave out --frame_step_mm"),
    ):
        with pytest.raises(InputError, match=asked):
            read_placed_sweep(path, SweepGeometry(**given | changes))


def test_a_steppers_sequence_takes_its_own_step_and_no_other(tmp_path):
    poses = [from_matvec(0.2 * np.eye(3), [0, 0, -2.5 * k]) for k in range(4)]
    path = write_plus(tmp_path / "a.mha", FRAMES, ImageToReferenceTransform=poses)
    # Its rows run away from the probe, which is to the front unless the tracker says otherwise.
    for values, rows in ((PARALLEL, 0.2), ({"device_axes": "LPS"}, -0.2)):
        grid = read_placed_sweep(path, SweepGeometry(**values)).grid
        np.testing.assert_allclose(grid.affine, np.diag([-0.2, rows, -2.5, 1]))
    with pytest.raises(InputError, match="states a step of 2.5"):
        read_placed_sweep(path, SweepGeometry(**PARALLEL | {"frame_step_mm": 1}))


@pytest.mark.parametrize("time_first", [True, False])
def test_a_slicer_sequence_is_frames_with_no_position(tmp_path, time_first):
    array, kinds = FRAMES.T[:, :, None], ["domain", "domain", "domain", "list"]
    directions, shift = [*np.diag([0.3, 0.4, 1]), [np.nan] * 3], int(time_first)
    header = {"kinds": np.roll(kinds, shift).tolist(), "space": "left-posterior-superior"}
    header["space directions"] = np.roll(directions, shift, axis=0)
    nrrd.write(str(tmp_path / "a.seq.nrrd"), np.moveaxis(array, 3, 0 if shift else 3), header)
    sweep = read_sweep(tmp_path / "a.seq.nrrd")
    assert not sweep.is_placed and sweep.spacing.tolist() == [0.3, 0.4]
    np.testing.assert_array_equal(sweep.frames, FRAMES)


@pytest.mark.parametrize(
    ("axis", "pixel", "radius", "height"),
    [
        ((0, 49, 39, 49), (10, 9), 20, 5),  # Side-fire, with the probe below the frame.
        ((39, -11, 0, -11), (10, 9), 10, 14.5),  # Above it, with its tip to the left.
        ((20, 29, 20, 0), (26, 9), 3, 10),  # End-fire.
    ],
)
def test_a_fan_turns_about_the_probes_axis(tmp_path, axis, pixel, radius, height):
    pages = [Image.fromarray(frame) for frame in FRAMES]
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    fan = {"spacing_mm": 0.5, "frame_step_deg": 30, "first_frame_deg": -30, "probe_axis": axis}
    sweep = read_placed_sweep(tmp_path / "a.tif", SweepGeometry(**fan))
    found = [sweep.to_mm(np.array(pixel, float), frame) for frame in range(4)]
    np.testing.assert_allclose(found[1], [0, radius, height], atol=1e-9)
    np.testing.assert_allclose(found[3], [radius * 3**0.5 / 2, radius / 2, height])
    for changes in ({"first_frame_deg": None}, {"frame_step_mm": 2}):
        with pytest.raises(InputError, match="For a fan pass"):
            read_placed_sweep(tmp_path / "a.tif", SweepGeometry(**fan | changes))


@pytest.mark.parametrize(
    "ordered",
    [
        "f9 f10 f11",
        "frame-1 frame-2 frame-3",
        "z-5 z-2.5 z0 z2.5 z5",
        "z_-15 z_-10 z_-5",
        "-0.5mm 0.5mm 1.5mm",
        "s1_0,5 s1_1,0 s1_1,5",
        "a.008 a.009 a.010",
        "p2_10_b1 p2_20_b1 p2_30_b1",
    ],
)
def test_frames_are_ordered_by_the_number_in_their_names(tmp_path, ordered):
    files = [tmp_path / f"{name}.png" for name in ordered.split()]
    assert by_number_in_name(tmp_path, files[::-1]) == files


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("1 2 3 10 11", "evenly from 3.png to 10.png"),
        ("f1 f1_mask f2 f2_mask", "f1_mask.png"),
        ("a1 a2 b1 b2", "one number alone"),
        ("f1 f01", "evenly"),
    ],
)
def test_names_that_leave_the_order_or_the_gaps_open_are_refused(tmp_path, names, cause):
    with pytest.raises(InputError, match=cause):
        by_number_in_name(tmp_path, [tmp_path / f"{name}.png" for name in names.split()])
