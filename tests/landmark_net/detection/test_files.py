import shutil
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from nibabel.affines import apply_affine, from_matvec
from PIL import Image
from scipy.spatial.transform import Rotation

from cganmotion.fitting.files.inputs import read_boundary
from data_tools.errors import InputError
from data_tools.geometry import Grid, Volume, fill
from data_tools.markups import read_markups
from data_tools.settings import SweepGeometry
from data_tools.sweeps import Sweep
from data_tools.training.onnx_cache import onnx_runner
from data_tools.ultrasound.canvas import Canvas
from data_tools.ultrasound.contours import POINT_COLUMNS, SPACE_COLUMNS, closed_spline
from data_tools.volumes import read_volume, write_volume
from landmark_net.commands import export_landmarks
from landmark_net.commands.detect_landmarks import main
from landmark_net.detection.files import detect_all
from landmark_net.detection.inference import FrameDetector, LandmarkDetector
from landmark_net.runs import LandmarkRun
from landmark_net.settings import DetectSettings
from landmark_net.targets import landmark_targets
from tests.formats import write_plus
from tests.helpers import RAYS, flags, read_rows, ring_frame, write_table

PIXELS, POINTS = ring_frame(np.random.default_rng(7))
SPACING = np.array([0.8, 1.0])


@pytest.fixture(scope="module")
def detector(landmark_run):
    return LandmarkDetector(landmark_run)


def numbers(row, columns):
    return np.array([float(row[column]) for column in columns]).reshape(6, -1)


def test_a_folder_gives_points_in_its_own_pixels_and_marks_empty_frames(landmark_run, tmp_path):
    noise = np.uint8(255 * np.random.default_rng(0).random(PIXELS.shape))
    frames = {
        "=8.png": PIXELS,
        "a16.png": 16 * np.uint16(PIXELS),
        "b.png": 0 * noise,
        "n.png": noise,
    }
    for name, pixels in frames.items():
        Image.fromarray(pixels).save(tmp_path / name)
    output = tmp_path / "points.csv"
    assert main(flags(ckpt=landmark_run, input=tmp_path, output=output, spacing_mm="0.8,1")) == 0
    rows = read_rows(output)
    assert list(rows[0])[:14] == ["image", "frame", *POINT_COLUMNS]
    assert rows[0]["image"] == "'=8.png"
    assert [row["status"] for row in rows] == ["ok", "ok", "blank", "no_gland"]
    assert [float(row["confidence4"]) > 0 for row in rows] == [True, True, False, False]
    assert np.abs((numbers(rows[0], POINT_COLUMNS) - POINTS) * SPACING).max() < 2.5
    np.testing.assert_array_equal(numbers(rows[0], POINT_COLUMNS), numbers(rows[1], POINT_COLUMNS))


def test_a_volume_stored_upside_down_gives_the_same_millimetres(detector, tmp_path):
    affine = np.diag([0.8, 1.0, 2.0, 1.0])
    volume = np.stack([0 * PIXELS.T, PIXELS.T[::-1, ::-1]], axis=-1)
    write_volume(tmp_path / "ras.nii.gz", Volume(volume, Grid(volume.shape, affine)))
    settings = DetectSettings(markups=True, masks=True, overlays=True)
    rows = detect_all(detector, tmp_path / "ras.nii.gz", tmp_path / "p.csv", settings)
    own = [95, 69] - POINTS
    assert np.abs((numbers(rows[1], POINT_COLUMNS) - own) * SPACING).max() < 2.5
    in_mm = numbers(rows[1], SPACE_COLUMNS)
    np.testing.assert_allclose(in_mm[:, :2], numbers(rows[1], POINT_COLUMNS) * SPACING, atol=1e-3)
    assert in_mm[:, 2].tolist() == [2] * 6
    extras = tmp_path / "p_files"
    np.testing.assert_allclose(read_markups(next(extras.glob("*.mrk.json"))).points, in_mm)
    mask = read_volume(next(extras.glob("*_mask.nii.gz")))
    np.testing.assert_allclose(
        mask.grid.to_mm(np.argwhere(mask.array)).mean(0), in_mm.mean(0), atol=1
    )


def test_bad_rows_are_all_reported_and_nothing_is_written(detector, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    table = write_table(tmp_path / "t.csv", [{"image": "a.png"}, {"image": "gone.png"}])
    with pytest.raises(InputError, match=r"row 2.*no pixel spacing.*\n.*row 3.*no such file"):
        detect_all(detector, table, tmp_path / "p.csv", DetectSettings(masks=True))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "t.csv"]


def test_exports_agree_with_keras(detector, tmp_path):
    assert export_landmarks.main(flags(ckpt=detector.run.folder, output=tmp_path)) == 0
    images = np.random.default_rng(0).random((3, 32, 32, 1), np.float32)
    logits = detector.network(images)
    expected = np.concatenate([tf.nn.softmax(logits[..., :7]), tf.sigmoid(logits[..., 7:])], -1)
    saved = tf.saved_model.load(str(tmp_path / "saved_model"))
    served = saved.signatures["serving_default"](image=images)["maps"]
    np.testing.assert_allclose(served, expected, atol=1e-5)
    onnx = onnx_runner((tmp_path / "model.onnx").read_bytes())
    np.testing.assert_allclose(onnx(images)[0], expected, atol=1e-5)


def test_only_earlier_detections_are_replaced_and_their_files_go_with_them(detector, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    output, plain = tmp_path / "p.csv", DetectSettings(spacing_mm=SPACING)
    detect_all(detector, tmp_path, output, replace(plain, overlays=True))
    assert len(detect_all(detector, tmp_path, output, plain)) == 1
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == [".p.csv.written.json", "a.png", "p.csv"]
    for rows in (
        [read_rows(output)[0] | {"x1": 3}],
        [read_rows(output)[0] | {"patient": "p"}],
        [{"image": "a.png", "x1": 3}],
    ):
        before = write_table(output, rows).read_bytes()
        with pytest.raises(InputError, match="not as this command wrote it"):
            detect_all(detector, tmp_path / "a.png", output, plain)
        assert output.read_bytes() == before


def test_a_mask_that_was_corrected_outlives_any_rerun(detector, tmp_path):
    Image.fromarray(PIXELS).save(image := tmp_path / "a.png")
    settings = DetectSettings(spacing_mm=SPACING, masks=True)
    detect_all(detector, image, tmp_path / "p.csv", settings)
    (mask,) = tmp_path.glob("p_files/*.png")
    Image.open(mask).rotate(3).save(mask)
    for masks in (True, False):
        with pytest.raises(InputError, match=f"{mask.name}: may have been changed"):
            detect_all(detector, image, tmp_path / "p.csv", replace(settings, masks=masks))
    assert mask.exists()


@pytest.mark.parametrize("placed", [True, False])
def test_every_output_is_read_as_a_detectors(landmark_run, tmp_path, placed):
    detector = LandmarkDetector(replace(LandmarkRun.open(landmark_run), synthetic=True))
    frames, geometry = np.stack([PIXELS] * 9), {"frame_step_mm": 3, "patient_right_on": "left"}
    write_volume(
        path := tmp_path / "us.nii",
        Volume(frames.T, Grid(frames.T.shape, np.diag([-0.8, -1, 3, 1]))),
    )
    if not placed:
        Image.fromarray(PIXELS).save(
            path := tmp_path / "us.tif", append_images=[Image.fromarray(PIXELS)] * 8
        )
    detect_all(
        detector,
        path,
        tmp_path / "p.csv",
        DetectSettings(spacing_mm=SPACING, masks=True, markups=placed),
    )
    outputs = (
        [tmp_path / "p.csv", *tmp_path.glob("p_files/0*")] if placed else [tmp_path / "p_files"]
    )
    for output in outputs:
        copy = (shutil.copy if placed else shutil.copytree)(
            output, tmp_path / f"copy{''.join(output.suffixes[-2:])}"
        )
        boundary, synthetic = read_boundary(copy, SweepGeometry(spacing_mm=SPACING, **geometry))
        assert boundary.detected and synthetic
    assert len(outputs) == (3 if placed else 1)


@pytest.mark.parametrize("related", [True, False])
def test_placed_slices_are_one_sweep_only_if_they_stack_up(detector, tmp_path, related):
    rng = np.random.default_rng(0)
    for number in (heights := rng.permutation(7)):
        origin = [0, 0, number] if related else rng.uniform(-50, 50, 3)
        pixels = PIXELS if number != 3 else rng.integers(0, 255, PIXELS.shape, np.uint8)
        grid = Grid((96, 70, 1), from_matvec(np.diag([-0.8, -1, 1]), origin))
        write_volume(tmp_path / f"{number}.nii", Volume(pixels.T[..., None], grid))
    table = write_table(tmp_path / "t.csv", [{"image": f"{n}.nii"} for n in heights])
    rows = {
        row["image"]: row
        for row in detect_all(detector, table, tmp_path / "p.csv", DetectSettings())
    }
    assert (rows["3.nii"]["status"], "sweep" in rows["3.nii"]) == (
        "mended" if related else "no_gland",
        related,
    )


@pytest.mark.parametrize("orientation", ["MF", "MNA", "UF", "UN"])
def test_a_plus_sequence_gives_the_same_landmarks_however_it_is_stored(
    detector, tmp_path, orientation
):
    signs = [-1 if orientation[0] == "U" else 1, -1 if orientation[1] == "F" else 1]
    frames = np.stack([PIXELS[:: signs[1], :: signs[0]]] * 2)
    path = write_plus(tmp_path / "a.mha", frames, orientation, ImageStatus=["OK"] * 2)
    row = detect_all(detector, path, tmp_path / "p.csv", DetectSettings(spacing_mm=SPACING))[0]
    expected = (POINTS - [47.5, 34.5]) * signs + [47.5, 34.5]
    np.testing.assert_allclose(numbers(row, POINT_COLUMNS), expected, atol=2.5)
    # Its transforms act on the frame as MF.
    write_plus(
        path,
        frames,
        orientation,
        ImageToTrackerTransform=[from_matvec(np.diag([0.8, 1, 1]), [0, 0, z]) for z in (0, 1)],
    )
    row = detect_all(detector, path, tmp_path / "p.csv", DetectSettings(device_axes="RAS"))[0]
    in_mm = numbers(row, SPACE_COLUMNS)[[0, 5, 4, 3, 2, 1], :2]
    np.testing.assert_allclose(in_mm, (POINTS * [1, -1] + [0, 69]) * SPACING, atol=3)


def test_numbered_rows_are_one_sweep_with_each_frame_in_its_place(detector, tmp_path):
    for number in (0, 1, 7):
        Image.fromarray(PIXELS).save(tmp_path / f"{number}.png")
    table = write_table(tmp_path / "t.csv", [{"image": f"{n}.png", "frame": n} for n in (7, 0, 1)])
    settings = DetectSettings(spacing_mm=SPACING, frame_step_mm=2, patient_right_on="left")
    rows = detect_all(detector, table, tmp_path / "p.csv", settings)
    assert [(row["frame"], row["s1_mm"]) for row in rows] == [(7, 14), (0, 0), (1, 2)]
    assert len(read_boundary(tmp_path / "p.csv", SweepGeometry())[0].points) == 18
    for frame, asked in (("", "column `frame`"), ("3.0", "column `sweep`")):
        write_table(table, [{"image": f"{n}.png", "frame": frame} for n in (0, 1)])
        with pytest.raises(InputError, match=asked):
            detect_all(detector, table, tmp_path / "p.csv", settings)


def test_tracked_frames_are_turned_upright_and_give_points_in_space(detector, tmp_path):
    turns = Rotation.from_euler("x", [[-9], [2], [5]], degrees=True).as_matrix()
    poses = [from_matvec(turn * [*SPACING, 1], [5, 6, 7]) for turn in turns]
    fields = {"ImageToTrackerTransform": poses, "ImageStatus": ["OK", "INVALID", "OK"]}
    path = write_plus(tmp_path / "a.mha", np.stack([PIXELS[::-1, ::-1]] * 3), **fields)
    settings = DetectSettings(device_axes="RAS", markups=True, masks=True)
    rows = detect_all(detector, path, tmp_path / "p.csv", settings)
    assert [row["status"] for row in rows] == ["ok", "untracked", "ok"]
    for row, pose in zip(rows[::2], poses[::2], strict=True):
        expected = apply_affine(pose, np.column_stack([[95, 69] - POINTS, np.zeros(6)]))
        np.testing.assert_allclose(numbers(row, SPACE_COLUMNS), expected, atol=2.5)
    assert len(read_boundary(tmp_path / "p.csv", SweepGeometry())[0].points) == 12


def ellipse_in_sight(images):
    """Maps of a detector that takes what it sees of a ring for the whole of a smaller one."""
    bright = np.argwhere(images[0, ..., 0] > 0.55)[:, ::-1]
    centre, radii = (bright.max(0) + bright.min(0)) / 2, np.ptp(bright, axis=0) / 2
    points = centre + RAYS / np.linalg.norm(RAYS / radii, axis=1, keepdims=True)
    return np.moveaxis(landmark_targets(np.float32([points]), images.shape[1], 3.0), -1, 1)


@pytest.mark.parametrize("columns", [160, 76], ids=["canvas", "frame"])
def test_a_gland_that_runs_off_the_canvas_or_the_frame_is_not_ok(detector, columns):
    errors, exact = [], FrameDetector(ellipse_in_sight, Canvas(size=64, spacing_mm=1), 3.0, 1.0)
    for seed in range(12):
        rng = np.random.default_rng(seed)
        pixels, points = ring_frame(rng, (70, columns), centre_mm=(rng.uniform(20, 25), 0))
        assert (points[:, 0] - (columns - 1) / 2).max() * 0.8 > 31
        learnt, found = (one.detect(Sweep(pixels[None], SPACING)) for one in (detector, exact))
        assert "ok" not in (learnt.status, found.status)
        assert columns == 160 or learnt.status != "mended"
        if found.status == "mended":
            errors.append(np.abs((found.points - points) * SPACING).max())
    # Where the frame holds the whole gland, a second look finds it.
    assert len(errors) > 6 and max(errors) < 3 if columns == 160 else not errors


def test_a_sweep_mends_a_lost_frame_unless_the_papers_result_is_asked_for(
    landmark_run, tmp_path, capsys
):
    frames = np.stack([PIXELS] * 7)
    frames[3] = np.random.default_rng(0).integers(0, 255, PIXELS.shape)
    grid = Grid(frames.T.shape, np.diag([-0.8, -1, 1, 1]))
    true = fill(closed_spline(POINTS), PIXELS.shape)
    write_volume(tmp_path / "us.nii", Volume(frames.T, grid))
    write_volume(tmp_path / "true.nii", Volume(np.uint8([true] * 7).T, grid))
    values = {"ckpt": landmark_run, "input": tmp_path / "us.nii", "output": tmp_path / "p.csv"}
    values |= {"reference": tmp_path / "true.nii", "masks": True, "overlays": True}
    for frame_by_frame, status, count in ((True, "no_gland", 6), (False, "mended", 7)):
        assert main(flags(**values, frame_by_frame=frame_by_frame)) == 0
        assert [row["status"] for row in read_rows(values["output"])][2:5] == ["ok", status, "ok"]
        mask = read_volume(next(tmp_path.glob("p_files/*mask.nii.gz"))).array.T > 0
        assert mask.any(axis=(1, 2)).sum() == count
        dice = 2 * (mask & true).sum() / (mask.sum() + 7 * true.sum())
        assert f"true.nii: {dice:.3f}." in capsys.readouterr().err
    assert len(read_boundary(values["output"], SweepGeometry())[0].points) >= 36
    overlay = np.array(Image.open(next(tmp_path.glob("p_files/*0003.png"))))
    for colour in ((0, 255, 0), (0, 191, 255)):  # The true outline, and the detected one.
        assert (overlay[:300] == colour).all(axis=-1).sum() > 300
