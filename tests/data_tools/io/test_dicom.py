import numpy as np
import pytest
from pydicom import uid

from data_tools.errors import InputError
from data_tools.geometry import Grid, Volume
from data_tools.settings import SweepGeometry
from data_tools.sweeps import read_placed_sweep, read_sweep
from data_tools.ultrasound.canvas import Canvas
from data_tools.volumes import read_volume
from tests.formats import item, placing, region, write_dicom, write_series
from tests.helpers import oblique_grid

GRID = oblique_grid(shape=(8, 6, 5))
SCAN = Volume(np.random.default_rng(0).integers(0, 999, GRID.shape), GRID)
SCREEN = np.full((60, 80), 100, np.uint8)
SCREEN[:10], SCREEN[-1, 0] = 255, 0  # A name is printed along the top.


def assert_same_in_space(found, expected):
    assert found.grid.contains(expected.grid.points()).all()
    np.testing.assert_allclose(found.at(expected.grid.points()), expected.array, atol=0.05)


@pytest.mark.parametrize("syntax", [None, uid.JPEGLSLossless, uid.RLELossless])
def test_a_series_is_read_in_any_codec_and_whatever_lies_beside_it(tmp_path, syntax):
    write_series(tmp_path, SCAN, syntax=syntax)
    others = {"SeriesInstanceUID": "1.2.4"}
    write_dicom(tmp_path / "report.dcm", SOPClassUID=uid.BasicTextSRStorage, **others)
    write_dicom(tmp_path / "shot", SCREEN, SOPClassUID=uid.SecondaryCaptureImageStorage, **others)
    write_dicom(tmp_path / "scout", SCREEN, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    assert_same_in_space(read_volume(tmp_path), SCAN)
    write_dicom(tmp_path / "adc", SCREEN, **placing(GRID, 0), **others)
    with pytest.raises(InputError, match="several DICOM series"):
        read_volume(tmp_path)


def test_enhanced_mr_is_placed_by_each_frames_own_position_and_rescaled(tmp_path):
    order = [3, 0, 4, 1, 2]
    places = [placing(GRID, k) for k in order]
    shared = item(
        PlaneOrientationSequence=[
            item(ImageOrientationPatient=places[0]["ImageOrientationPatient"])
        ],
        PixelMeasuresSequence=[item(PixelSpacing=places[0]["PixelSpacing"])],
        PixelValueTransformationSequence=[item(RescaleSlope=0.5, RescaleIntercept=-1)],
    )
    each = [
        item(PlanePositionSequence=[item(ImagePositionPatient=one["ImagePositionPatient"])])
        for one in places
    ]
    groups = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": each}
    path = write_dicom(tmp_path / "mr.dcm", np.uint16(2 * SCAN.array.T[order] + 2), **groups)
    for name in (path, tmp_path):
        assert_same_in_space(read_volume(name), SCAN)


def test_ultrasound_slices_keep_their_own_places_even_with_one_missing(tmp_path):
    grid = Grid((8, 6, 5), np.diag([-0.4, -0.4, 2.5, 1]))
    write_series(tmp_path, Volume(np.broadcast_to(np.arange(5), grid.shape), grid))
    assert read_sweep(tmp_path).grid.matches(grid)
    (tmp_path / "IM0").unlink()
    sweep = read_sweep(tmp_path)
    heights = [sweep.to_mm(np.zeros(2), frame)[2] for frame in range(4)]
    assert sweep.grid is None and heights == (2.5 * sweep.frames[:, 0, 0]).tolist()
    with pytest.raises(InputError, match="leave out --frame_step_mm"):
        read_placed_sweep(tmp_path, SweepGeometry(frame_step_mm=2.5, patient_right_on="left"))


def test_frames_with_no_position_follow_their_instance_numbers(tmp_path):
    for name, number in (("a", 3), ("b", 1), ("c", 2)):
        write_dicom(tmp_path / name, SCREEN // 100 * number, InstanceNumber=number)
    assert read_sweep(tmp_path, 0.5).frames[:, 30, 0].tolist() == [1, 2, 3]
    write_dicom(tmp_path / "d", SCREEN, InstanceNumber=9)
    with pytest.raises(InputError, match="do not rise evenly from a to d"):
        read_sweep(tmp_path, 0.5)


@pytest.mark.parametrize(
    ("box", "given"),
    [
        ((5, 10, 81, 61), None),
        ((5, 10, 99, 59), 0.5),
        ((10, 20, 159, 119), 1),
        ((5, 10, 159, 119), 4),
    ],
)
def test_the_banner_is_blanked_however_far_the_region_overhangs(tmp_path, box, given):
    path = write_dicom(tmp_path / "a", SCREEN, SequenceOfUltrasoundRegions=[region(*box)])
    sweep = read_sweep(path, given)
    assert sweep.frames.max() == 100 and sweep.spacing.tolist() == [given or 0.5] * 2
    if given:
        with pytest.raises(InputError, match="no pixel spacing"):
            read_sweep(path)


def test_a_copied_slice_counts_once_and_a_missing_one_is_named(tmp_path, caplog):
    folder = write_series(tmp_path / "mr", SCAN)
    again = {"SOPClassUID": uid.MRImageStorage} | placing(GRID, 2)
    write_dicom(folder / "IM9 (1)", np.uint16(SCAN.array[:, :, 2].T), **again)
    np.testing.assert_allclose(read_volume(folder).at(GRID.points()), SCAN.array, atol=0.01)
    assert "Left out IM9 (1)" in caplog.text
    write_dicom(folder / "IM9 (1)", np.uint16(SCAN.array[:, :, 0].T), **again)
    with pytest.raises(InputError, match=r"IM9 \(1\).* 0 mm apart"):
        read_volume(folder)


@pytest.mark.parametrize(
    "values",
    [
        {"Modality": "US", "BurnedInAnnotation": "YES"},
        {"Modality": "OT", "BurnedInAnnotation": "YES"},
        {"BurnedInAnnotation": "YES", "SOPClassUID": uid.SecondaryCaptureImageStorage},
        {"SequenceOfUltrasoundRegions": [item(RegionSpatialFormat=3)]},
        {"SequenceOfUltrasoundRegions": [region(200, 200, 300, 300)]},
    ],
)
def test_a_frame_whose_tissue_cannot_be_located_is_refused(tmp_path, values):
    with pytest.raises(InputError, match="text"):
        read_sweep(write_dicom(tmp_path / "a", SCREEN, **values), 0.5)


def test_a_split_screen_needs_its_plane_named_and_a_colour_box_is_no_plane(tmp_path):
    regions = [
        region(40, 10, 79, 59, mm=0.3),
        region(0, 10, 39, 59),
        region(45, 20, 60, 40, kind=2),
    ]
    path = write_dicom(tmp_path / "a", SCREEN, SequenceOfUltrasoundRegions=regions)
    with pytest.raises(InputError, match="--plane"):
        Canvas(size=32).draw(read_sweep(path), 0)
    sweep = read_sweep(path, geometry=SweepGeometry(plane=2))
    assert sweep.centre.tolist() == [59.5, 34.5] and sweep.spacing == pytest.approx([0.3, 0.3])
    assert not sweep.frames[..., :40].any() and sweep.frames[0, 10:, 40:].all()
    with pytest.raises(InputError, match="no plane 3"):
        read_sweep(path, geometry=SweepGeometry(plane=3))


def test_an_artemis_volume_has_coronal_frames(tmp_path):
    pixels = np.zeros((4, 6, 8), np.uint8)
    pixels[3, 1, 2] = 1
    maker = {"Manufacturer": "Eigen", "ManufacturerModelName": "Artemis"}
    sweep = read_sweep(write_dicom(tmp_path / "a", pixels, PixelAspectRatio=[400, 400], **maker))
    np.testing.assert_allclose(sweep.volume().points_inside(), 0.4 * np.array([[3, 1, 1]]))
