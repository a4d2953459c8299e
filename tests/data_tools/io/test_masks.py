import json

import highdicom
import nrrd
import numpy as np
import pydicom
import pytest
from nibabel.affines import from_matvec
from PIL import Image
from scipy import ndimage

from data_tools.errors import InputError
from data_tools.geometry import LPS_SIGNS, Grid, Volume
from data_tools.io.files import distinct_names, safe_name
from data_tools.io.labels import choose, choose_targets, select
from data_tools.sweeps import Sweep
from data_tools.targets import read_targets
from data_tools.ultrasound.masks import read_sweep_mask
from data_tools.volumes import read_mask, write_volume
from tests.formats import item, write_dicom, write_series
from tests.helpers import blob, ellipsoid, oblique_grid

GRID = oblique_grid(shape=(40, 26, 20), spacing=(1.0, 1.5, 2.0))
GLAND = ellipsoid(GRID, GRID.centre + [2, -1, 1], 12).array > 0
LESION = ellipsoid(GRID, GRID.centre + [5, 1, 3], 4).array > 0
FRAME = Sweep(np.zeros((1, 40, 60)), 0.5)
BOX = np.zeros((1, 40, 60), bool)
BOX[0, 10:25, 20:45] = True
CORNERS = [[20, 10], [45, 10], [45, 25], [20, 25]]
ANGLES = np.linspace(0, 2 * np.pi, 40, endpoint=False)


def assert_is(found, expected):
    np.testing.assert_array_equal(found.at(GRID.points(), outside=0.0) > 0.5, expected)


def test_several_labels_are_listed_until_the_glands_are_named(tmp_path):
    path = tmp_path / "m.nii"
    write_volume(path, Volume(np.where(LESION, 5, GLAND).astype(np.uint8), GRID))
    with pytest.raises(InputError, match="labels 1, 5. Say which .* --labels"):
        read_mask(path)
    with pytest.raises(InputError, match="none of --labels=2. It has 1, 5"):
        read_mask(path, ["2"])
    assert_is(read_mask(path, 5), LESION)
    for labels in ("all", ["1", "5"]):
        assert_is(read_mask(path, labels), GLAND | LESION)


@pytest.mark.parametrize("peak", [1, 255])
@pytest.mark.parametrize(("shift", "order"), [((0.5, 0, 0), 1), ((0.5,) * 3, 1), ((0.3,) * 3, 3)])
def test_a_resampled_mask_keeps_its_volume(peak, shift, order):
    soft = ndimage.shift(peak * np.float32(GLAND), shift, order=order)
    soft = soft.round().clip(0, 255).astype(np.uint8) if peak > 1 else soft
    assert select(None, soft, ()).sum() == pytest.approx(GLAND.sum(), rel=0.03)


def test_labels_that_were_blurred_together_are_taken_together_or_not_at_all():
    zones = GLAND * (1.0 + (np.arange(40) > 20))[:, None, None]
    soft = ndimage.shift(zones, 0.3, order=1)
    assert select(None, soft, ["1", "2"]).sum() == pytest.approx(GLAND.sum(), rel=0.15)
    for labels, cause in (((), "labels 1, 2"), (["1"], "nearest-neighbour")):
        with pytest.raises(InputError, match=cause):
            select(None, soft, labels)


@pytest.mark.parametrize(
    ("labels", "answer"),
    [
        ("TZ,Peripheral  Zone", [0, 1]),
        ("1,2,3,4", [0, 1, 2]),
        ("TZ,PZ", None),
        ("1,22", None),
        ("all,PZ", None),
    ],
)
def test_a_label_that_is_not_there_is_refused_if_it_may_be_mistyped(labels, answer):
    segments = [("TZ", "1"), ("Peripheral zone", "2"), ("Lesion", "3")]
    if answer:
        assert choose("m", segments, labels.split(",")) == answer
    else:
        with pytest.raises(InputError, match="no label (PZ|22).*Peripheral zone = 2"):
            choose("m", segments, labels.split(","))


def test_organs_are_no_targets_unless_they_are_named():
    names = [
        "Prostate",
        "PZ",
        "Transition zone",
        "rectum",
        "Left seminal vesicle",
        "PZ lesion",
        "ROI",
    ]
    segments, shapes = [(name,) for name in names], [True] * len(names)
    assert choose_targets("m", segments, (), (), shapes) == [5, 6]
    assert choose_targets("m", segments, (), ["ROI", "PZ lesion"], shapes) == [5]
    assert choose_targets("m", segments, ["Rectum"], (), shapes) == [3]


@pytest.mark.parametrize("weaker", [0.2, 0.45])
@pytest.mark.parametrize("kind", ["flat", "percent", "touching", "soft", "soft and near"])
def test_the_weaker_of_two_lesions_is_a_target_too(tmp_path, kind, weaker):
    grid = Grid.cube(0, 41, 1.0)
    centres = np.outer([-1, 1], [{"touching": 4, "soft and near": 6}.get(kind, 12), 0, 0])
    shapes = [
        blob(grid, one, 2.5).array / 100 if "soft" in kind else ellipsoid(grid, one, 4.4).array
        for one in centres
    ]
    array = np.maximum(0.9 * shapes[0], weaker * shapes[1]) + ("soft" in kind) * 1e-3
    write_volume(
        tmp_path / "m.nii", Volume(np.rint(250 * array) if kind == "percent" else array, grid)
    )
    found = read_targets(tmp_path / "m.nii")[0].points
    np.testing.assert_allclose(found[found[:, 0].argsort()], centres, atol=0.3)


def test_a_speck_is_left_out_with_a_word_but_a_lone_voxel_is_a_target(tmp_path, caplog):
    array = np.uint8(LESION)
    array[2, 2, 2], array[30, 20, 15] = 1, 2
    write_volume(tmp_path / "m.nii", Volume(array, GRID))
    assert read_targets(tmp_path / "m.nii")[0].labels == ["1", "2"]
    assert "left out 1 specks of 1" in caplog.text


def test_names_that_would_share_a_file_are_numbered():
    names = distinct_names(
        ["Lesion 1", "lesion 1", "Lesion/1", "Lesion 1 (2)", "x" * 99, "y" + "x" * 99]
    )
    assert names[:3] == ["Lesion 1", "lesion 1 (2)", "Lesion/1 (3)"]
    assert len({safe_name(name).lower() for name in names}) == 6


def test_cvats_images_are_matched_by_name_or_else_by_their_numbers(tmp_path):
    shape = '<polygon label="a" points="20,10;45,10;45,25;20,25"/>'
    images = "".join(
        f'<image id="{index}" name="f{n}.png" width="60" height="40">{shape * (n == 10)}</image>'
        for index, n in enumerate(sorted(range(12), key=str))
    )
    (path := tmp_path / "m.xml").write_text(f"<annotations>{images}</annotations>")
    files = tuple(tmp_path / f"f{n}.jpg" for n in range(8, 11))
    for sweep, frame in (
        (Sweep(np.zeros((12, 40, 60)), 1), 10),
        (Sweep(np.zeros((3, 40, 60)), 1, files=files), 2),
    ):
        assert np.flatnonzero(read_sweep_mask(path, sweep).any(axis=(1, 2))).tolist() == [frame]


def test_a_mask_of_its_sweeps_shape_must_lie_on_it_but_may_be_stored_the_other_way(tmp_path):
    sweep, path = Sweep(np.zeros(GRID.shape[::-1]), GRID.spacing[:2], GRID), tmp_path / "m.nii"
    flipped = Grid(GRID.shape, GRID.affine @ from_matvec(np.diag([-1, 1, 1]), [39, 0, 0]))
    write_volume(path, Volume(np.uint8(GLAND[::-1]), flipped))
    np.testing.assert_array_equal(read_sweep_mask(path, sweep), GLAND.T)
    write_volume(
        path,
        Volume(np.uint8(GLAND), Grid(GRID.shape, from_matvec(np.eye(3), [4, 0, 0]) @ GRID.affine)),
    )
    with pytest.raises(InputError, match="40 x 26 x 20 voxels.* and the image 40 x 26 x 20"):
        read_sweep_mask(path, sweep)


def test_a_layered_slicer_segmentation_gives_its_gland_and_its_targets(tmp_path):
    placing = LPS_SIGNS[:, None] * GRID.affine[:3]
    header = {"space": "left-posterior-superior", "kinds": ["list", *["domain"] * 3]}
    header |= {"space directions": [[np.nan] * 3, *placing.T[:3]], "space origin": placing[:, 3]}
    for layer, name in enumerate(["Lesion", "Prostate"]):
        values = {"Name": name, "Layer": layer, "LabelValue": 1}
        header |= {f"Segment{layer}_{key}": str(value) for key, value in values.items()}
    path = tmp_path / "a.seg.nrrd"
    nrrd.write(str(path), np.uint8([LESION, GLAND]), header)
    assert_is(read_mask(path), GLAND)
    assert_is(read_mask(path, "lesion"), LESION)
    targets, _ = read_targets(path)
    assert targets.labels == ["Lesion"]
    np.testing.assert_allclose(targets.points[0], GRID.centre + [5, 1, 3], atol=0.3)


def test_a_dicom_segmentation_lies_where_its_series_does(tmp_path):
    unknown = ("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "StudyID")
    header = dict.fromkeys((*unknown, "StudyDate", "StudyTime", "AccessionNumber"), "")
    header |= {"StudyInstanceUID": "1.2", "FrameOfReferenceUID": "1.3", "SliceThickness": 2}
    series = write_series(tmp_path / "mr", Volume(GLAND, GRID), Modality="MR", **header)
    sources = [pydicom.dcmread(path) for path in series.iterdir()]
    slices = [round(GRID.to_index(LPS_SIGNS * one.ImagePositionPatient)[2]) for one in sources]
    code = pydicom.sr.coding.Code("85756007", "SCT", "Tissue")
    described = [
        highdicom.seg.SegmentDescription(number, name, code, code, "MANUAL")
        for number, name in ((1, "lesion"), (2, "Whole Gland"))
    ]
    stack = np.stack([LESION.T[slices], GLAND.T[slices]], axis=-1)
    numbering = ("1.4", 1, "1.5", 1, "maker", "model", "1", "1")
    highdicom.seg.Segmentation(sources, stack, "BINARY", described, *numbering).save_as(
        tmp_path / "seg.dcm"
    )
    assert_is(read_mask(tmp_path / "seg.dcm"), GLAND)
    assert_is(read_mask(tmp_path / "seg.dcm", 1), LESION)


def circles(slices):
    """A cylinder of radius 9 mm, on the grid's own slices."""
    ring = 9 * np.column_stack([np.cos(ANGLES), np.sin(ANGLES)]) / GRID.spacing[:2] + [22, 12]
    return [GRID.to_mm(np.column_stack([ring, np.full(40, k)])) * LPS_SIGNS for k in slices]


@pytest.mark.parametrize("name", ["rt.dcm", "curves.mrk.json"])
def test_outlines_in_space_become_a_mask_whatever_slices_they_lie_on(tmp_path, name):
    def written(outlines, path=tmp_path / name):
        if name == "rt.dcm":
            drawn = [
                item(
                    ContourGeometricType="CLOSED_PLANAR", ContourData=one.round(4).ravel().tolist()
                )
                for one in outlines
            ]
            rois = [item(ROINumber=n, ROIName=roi) for n, roi in ((3, "Rectum"), (7, "PROSTATE"))]
            regions = [item(ReferencedROINumber=7, ContourSequence=drawn)]
            regions += [item(ReferencedROINumber=3, ContourSequence=drawn[:1])]
            values = {"StructureSetROISequence": rois, "ROIContourSequence": regions}
            return write_dicom(path, Modality="RTSTRUCT", **values)
        points = [[{"position": point.tolist()} for point in one[::5]] for one in outlines]
        curves = [{"type": "ClosedCurve", "controlPoints": one} for one in points]
        path.write_text(json.dumps({"markups": curves}))
        return path

    mask = read_mask(written(circles(range(5, 12))))
    assert mask.array.sum() * mask.grid.spacing.prod() == pytest.approx(np.pi * 81 * 14, rel=0.02)
    np.testing.assert_allclose(mask.points_inside().mean(0), GRID.to_mm([22, 12, 8]), atol=0.1)
    path = written(circles([5, 6, 9]))
    inside = GRID.to_index(read_mask(path).points_inside())
    assert np.unique(inside[:, 2].round(2)).tolist() == [5, 6, 9]
    masks = read_sweep_mask(path, Sweep(np.zeros(GRID.shape[::-1]), GRID.spacing[:2], GRID))
    assert np.flatnonzero(masks.any(axis=(1, 2))).tolist() == [5, 6, 9]
    assert ndimage.center_of_mass(masks[9]) == pytest.approx((12, 22), abs=0.1)


@pytest.mark.parametrize(
    "kind", ["palette", "colour", "transparent", "jpeg", "labelme", "cvat", "brush"]
)
def test_a_frames_mask_is_the_same_from_any_tool(tmp_path, kind):
    path, other = tmp_path / "m.png", [[0, 30], [9, 30], [9, 39]]
    if kind == "palette":
        image = Image.fromarray(np.uint8(BOX[0])).convert("P")
        image.putpalette([200, 200, 0, 0, 0, 90])
        image.save(path)
    elif kind in ("colour", "transparent"):
        colours = [[0, 0, 0, 255] if kind == "colour" else [9, 9, 9, 0], [0, 0, 255, 255]]
        Image.fromarray(np.uint8(colours)[np.uint8(BOX[0])]).save(path)
    elif kind == "jpeg":
        Image.fromarray(255 * np.uint8(BOX[0])).save(path := tmp_path / "m.jpg")
    elif kind == "labelme":
        shapes = [{"label": "rectum", "points": other}, {"label": "prostate", "points": CORNERS}]
        path = tmp_path / "m.json"
        path.write_text(json.dumps({"shapes": shapes, "imageHeight": 40, "imageWidth": 60}))
    else:
        shape = '<polygon label="a" points="20,10;45,10;45,25;20,25"/>'
        if kind == "brush":
            shape = '<mask label="a" rle="25, 375" left="20" top="9" width="25" height="16"/>'
        images = "".join(
            f'<image id="{n}" name="{n}/f.png" width="60" height="40">{shape * n}</image>'
            for n in range(2)
        )
        (path := tmp_path / "m.xml").write_text(f"<annotations>{images}</annotations>")
    np.testing.assert_array_equal(read_sweep_mask(path, FRAME, (), tmp_path / "1/f.png"), BOX)


def test_two_colours_are_two_labels(tmp_path):
    colours = np.uint8([[0, 0, 0], [0, 0, 255], [255, 0, 0]])
    Image.fromarray(colours[np.where(BOX[0], 1, 2 * (np.arange(60) > 50))]).save(tmp_path / "m.png")
    with pytest.raises(InputError, match="#0000ff, #ff0000"):
        read_sweep_mask(tmp_path / "m.png", FRAME)
    np.testing.assert_array_equal(read_sweep_mask(tmp_path / "m.png", FRAME, ["#0000FF"]), BOX)


@pytest.mark.parametrize(("signs", "axes"), [((-1, -1), None), ((-1, 1), "LAS"), ((1, 1), "RAS")])
def test_a_placed_mask_of_an_unplaced_frame_is_refused_if_it_may_be_flipped(tmp_path, signs, axes):
    grid = Grid((60, 40, 1), np.diag([*np.multiply(signs, 0.5), 1, 1]))
    write_volume(tmp_path / "m.nii", Volume(np.uint8(BOX.T), grid))
    if axes:
        with pytest.raises(InputError, match=f"has {axes} axes"):
            read_sweep_mask(tmp_path / "m.nii", FRAME)
    else:
        np.testing.assert_array_equal(read_sweep_mask(tmp_path / "m.nii", FRAME), BOX)
