import json

import highdicom
import nrrd
import numpy as np
import pydicom
import pytest
from PIL import Image
from scipy import ndimage

from data_tools.errors import InputError
from data_tools.geometry import LPS_SIGNS, Grid, Volume
from data_tools.io.labels import read_targets
from data_tools.io.segments import select
from data_tools.sweeps import Sweep
from data_tools.ultrasound.masks import read_sweep_mask
from data_tools.volumes import read_mask, write_volume
from tests.formats import item, write_dicom, write_series
from tests.helpers import ellipsoid, oblique_grid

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
def test_outlines_in_space_become_a_mask_unless_slices_are_missing(tmp_path, name):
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
    with pytest.raises(InputError, match="evenly spaced"):
        read_mask(path)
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
