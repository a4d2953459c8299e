import h5py
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from data_tools.errors import InputError
from data_tools.geometry import Grid, Volume
from data_tools.markups import read_markups
from data_tools.settings import SweepGeometry
from data_tools.sweeps import Sweep, read_placed_sweep, read_sweep
from data_tools.ultrasound.canvas import Canvas
from data_tools.ultrasound.masks import read_sweep_mask
from data_tools.volumes import write_volume
from tests.helpers import ring_frame

CANVAS = Canvas(size=64, spacing_mm=1.1)
PIXELS, _ = ring_frame(np.random.default_rng(0))


@given(st.integers(0, 2**31))
def test_a_spot_lands_where_its_point_does(seed):
    rng = np.random.default_rng(seed)
    size, spacing = rng.integers(60, 200, 2), rng.uniform(0.4, 1.5, 2)
    point = (size - 1) / 2 + rng.uniform(-4, 4, 2) / spacing
    offsets = (np.moveaxis(np.indices(size[::-1])[::-1], 0, -1) - point) * spacing
    affine = np.diag([*(spacing * rng.choice([-1, 1], 2)), 1, 1])[[*rng.permutation(2), 2, 3]]
    grid = Grid((*size, 1), affine) if seed % 3 else None
    sweep = Sweep(np.exp(-np.square(offsets).sum(-1) / 10)[None], spacing, grid)
    found = np.array(ndimage.center_of_mass(CANVAS.draw(sweep, 0)))[::-1]
    np.testing.assert_allclose(found, CANVAS.from_pixels(sweep, point), atol=0.03)
    np.testing.assert_allclose(CANVAS.to_pixels(sweep, found), point, atol=0.1)


@pytest.mark.parametrize("name", ["16.png", "12.tif", "rgb.png", "float.tif", "a.h5", "a.nrrd"])
def test_format_and_bit_depth_change_nothing(tmp_path, name):
    path, wide = tmp_path / name, PIXELS.astype(np.uint16)
    pictures = {"16.png": wide * 257, "12.tif": wide * 16, "float.tif": np.float32(wide / 255)}
    if name == "a.h5":
        with h5py.File(path, "w") as file:
            file["frames"] = PIXELS[None]
    elif name == "a.nrrd":
        image = sitk.GetImageFromArray(PIXELS)
        image.SetSpacing((0.8, 1.0))
        sitk.WriteImage(image, path)
    else:
        Image.fromarray(pictures.get(name, np.dstack([PIXELS] * 3))).save(path)
    expected = CANVAS.draw(Sweep(PIXELS[None], np.array([0.8, 1.0])), 0)
    np.testing.assert_array_equal(CANVAS.draw(read_sweep(path, (0.8, 1.0)), 0), expected)


@pytest.mark.parametrize("order", ["RAS", "PRS", "SLA"])
def test_a_volume_is_seen_the_same_way_up_however_it_is_stored(tmp_path, order):
    sweep = Volume(np.stack([PIXELS.T] * 3, -1), Grid((96, 70, 3), np.diag([-0.8, -1, 2, 1])))
    write_volume(tmp_path / "lps.nii", sweep)
    sitk.WriteImage(
        sitk.DICOMOrient(sitk.ReadImage(tmp_path / "lps.nii"), order), tmp_path / "a.nrrd"
    )
    expected = CANVAS.draw(Sweep(PIXELS[None], np.array([0.8, 1.0])), 0)
    found = CANVAS.draw(read_sweep(tmp_path / "a.nrrd"), 1)
    np.testing.assert_allclose(found.astype(int), expected, atol=1)


def test_missing_or_contradicted_spacing_is_an_error(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="no pixel spacing"):
        read_sweep(tmp_path / "a.png")
    write_volume(tmp_path / "a.nii", Volume(np.ones((4, 4, 4)), Grid.cube([0, 0, 0], 4, 0.5)))
    with pytest.raises(InputError, match="states a spacing"):
        read_sweep(tmp_path / "a.nii", (0.3,))


def test_a_folder_of_frames_is_stacked_in_natural_order(tmp_path):
    for number in (10, 9):
        Image.fromarray(np.full((4, 6), number, np.uint8)).save(tmp_path / f"frame{number}.png")
    sweep = read_placed_sweep(
        tmp_path, SweepGeometry(spacing_mm=(0.5, 0.25), frame_step_mm=-2.0, patient_right_on="left")
    )
    assert sweep.frames[:, 0, 0].tolist() == [9, 10]
    assert sweep.grid.to_mm([2, 4, 1]).tolist() == [-1, -1, -2]


def test_text_round_the_tissue_of_a_dicom_is_blanked(tmp_path):
    one, region = pydicom.Dataset(), pydicom.Dataset()
    region.RegionSpatialFormat = 1
    region.PhysicalUnitsXDirection = region.PhysicalUnitsYDirection = 3
    region.PhysicalDeltaX, region.PhysicalDeltaY = 0.08, 0.1
    region.RegionLocationMinX0, region.RegionLocationMinY0 = 0, 10
    region.RegionLocationMaxX1, region.RegionLocationMaxY1 = 95, 69
    one.SOPClassUID, one.SequenceOfUltrasoundRegions = pydicom.uid.UltrasoundImageStorage, [region]
    one.set_pixel_data(PIXELS, "MONOCHROME2", 8)
    one.save_as(tmp_path / "IM1", enforce_file_format=True)
    sweep = read_sweep(tmp_path / "IM1")
    np.testing.assert_allclose(sweep.spacing, [0.8, 1.0])
    np.testing.assert_array_equal(sweep.frames[0, 10:], PIXELS[10:])
    assert not sweep.frames[0, :10].any()


@pytest.mark.parametrize(
    ("name", "frames", "spacing"),
    [
        ("OBXXXX1A_rle_2frame.dcm", 2, 0.2623),
        ("gdcm-US-ALOKA-16.dcm", 1, 0.3827),
        ("US1_J2KI.dcm", 1, None),
        ("examples_ybr_color.dcm", 30, None),
    ],
)
def test_scanners_own_dicom(outside_data, name, frames, spacing):
    path = outside_data / "formats" / "ultrasound_dicom" / name
    if spacing is None:
        with pytest.raises(InputError, match="spacing_mm"):
            read_sweep(path)
    sweep = read_sweep(path, None if spacing else (0.5,))
    assert len(sweep.frames) == frames
    assert sweep.frames[0].std() > 1
    np.testing.assert_allclose(sweep.spacing, spacing or 0.5, atol=1e-4)


def test_real_fiducials_lie_in_the_real_gland(outside_data):
    folder = outside_data / "data" / "trus_volume"
    sweep = read_sweep(folder / "us.nrrd")
    x, y, frame = np.rint(sweep.grid.to_index(read_markups(folder / "fiducials.mrk.json").points)).T
    mask = read_sweep_mask(folder / "gland.nrrd", sweep)
    assert mask[frame.astype(int), y.astype(int), x.astype(int)].all()
