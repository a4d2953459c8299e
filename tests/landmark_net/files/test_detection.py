from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from nibabel.affines import apply_affine, from_matvec
from PIL import Image
from scipy.spatial.transform import Rotation

from cganmotion.fitting.inputs import read_boundary
from data_tools.errors import InputError
from data_tools.geometry import Grid, Volume
from data_tools.markups import read_markups
from data_tools.settings import SweepGeometry
from data_tools.training.export import onnx_runner
from data_tools.ultrasound.contours import POINT_COLUMNS, SPACE_COLUMNS
from data_tools.volumes import read_volume, write_volume
from landmark_net.commands import export_landmarks
from landmark_net.commands.detect_landmarks import main
from landmark_net.files.detection import detect_all
from landmark_net.inference import LandmarkDetector
from landmark_net.settings import DetectSettings
from tests.formats import write_plus
from tests.helpers import flags, read_rows, ring_frame, write_table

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
    np.testing.assert_allclose(onnx(images), expected, atol=1e-5)


def test_only_earlier_detections_are_replaced_and_their_files_go_with_them(detector, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    output, plain = tmp_path / "p.csv", DetectSettings(spacing_mm=SPACING)
    detect_all(detector, tmp_path, output, replace(plain, overlays=True))
    assert len(detect_all(detector, tmp_path, output, plain)) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "p.csv"]
    for rows in ([read_rows(output)[0] | {"patient": "p"}], [{"image": "a.png", "x1": 3}]):
        before = write_table(output, rows).read_bytes()
        with pytest.raises(InputError, match="not as this command writes it"):
            detect_all(detector, tmp_path / "a.png", output, plain)
        assert output.read_bytes() == before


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
