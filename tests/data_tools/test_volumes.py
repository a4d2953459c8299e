import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from data_tools.errors import InputError
from data_tools.geometry import LPS_SIGNS, Grid, Volume
from data_tools.io.labels import lesions_of
from data_tools.motion_records import MotionGrids
from data_tools.volumes import read_field, read_mask, read_volume, write_volume
from tests.formats import write_series
from tests.helpers import blob, oblique_grid

GRID = oblique_grid()
MR = blob(GRID, GRID.centre + [6, -3, 2])


@pytest.mark.parametrize("name", ["mr.nii", "mr.nrrd", "mr.mha", "mr.mhd", "series"])
def test_every_format_and_axis_order_gives_the_same_prepared_image(tmp_path, name):
    write_volume(tmp_path / "first.nii.gz", MR)
    if name == "series":
        write_series(tmp_path / name, Volume(100 * MR.array, GRID))
    else:
        image = sitk.DICOMOrient(sitk.ReadImage(tmp_path / "first.nii.gz"), "PIR")
        sitk.WriteImage(image, tmp_path / name)
    found, expected = (
        MotionGrids(fov_mm=40).prepare(v) for v in (read_volume(tmp_path / name), MR)
    )
    np.testing.assert_allclose(found.grid.affine, expected.grid.affine, atol=1e-3)
    np.testing.assert_allclose(found.array, expected.array, atol=2e-3)
    peak = found.grid.to_mm(np.unravel_index(found.array.argmax(), found.grid.shape))
    np.testing.assert_allclose(peak, GRID.centre + [6, -3, 2], atol=1.01)
    assert (found.array.mean(), found.array.std()) == pytest.approx((0, 1), abs=1e-5)


def test_a_missing_dicom_slice_is_refused(tmp_path):
    write_series(tmp_path / "mr", MR)
    (tmp_path / "mr" / "IM3").unlink()
    with pytest.raises(InputError, match="unevenly spaced"):
        read_volume(tmp_path / "mr")


def test_nifti_in_metres_is_read_in_mm(tmp_path):
    image = nib.Nifti1Image(MR.array, np.diag([1e-3, 1e-3, 1e-3, 1]) @ GRID.affine)
    image.header.set_xyzt_units("meter")
    nib.save(image, tmp_path / "mr.nii")
    np.testing.assert_allclose(read_volume(tmp_path / "mr.nii").grid.affine, GRID.affine, atol=1e-4)


def test_simpleitk_moves_points_by_a_written_field(tmp_path):
    matrix = np.array([[0.1, 0.02, 0], [-0.03, 0.05, 0.04], [0, 0.06, -0.08]])
    write_volume(tmp_path / "u.nii.gz", Volume(GRID.points() @ matrix.T + [1, 2, 3], GRID))
    image = sitk.ReadImage(tmp_path / "u.nii.gz", sitk.sitkVectorFloat64)
    point = GRID.centre + [3, -4, 5]
    moved = sitk.DisplacementFieldTransform(image).TransformPoint(LPS_SIGNS * point)
    np.testing.assert_allclose(LPS_SIGNS * moved, point + matrix @ point + [1, 2, 3], atol=1e-3)


def test_an_itk_vector_image_needs_its_frame_stated(tmp_path):
    vectors = np.broadcast_to(np.float32([1, 2, 3]), (4, 5, 6, 3)).copy()
    sitk.WriteImage(sitk.GetImageFromArray(vectors, isVector=True), tmp_path / "u.nii")
    with pytest.raises(InputError, match="--vector_frame"):
        read_field(tmp_path / "u.nii")
    assert read_field(tmp_path / "u.nii", "lps").array[0, 0, 0].tolist() == [-1, -2, 3]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("cut", "truncated"),
        ("nan", "NaN"),
        ("huge", "limit"),
        ("bare", "no 3D"),
        ("two", "disagree"),
    ],
)
def test_bad_nifti_names_the_file_and_the_cause(tmp_path, fault, cause):
    path = tmp_path / "bad.nii"
    array = MR.array * (np.nan if fault == "nan" else 1)
    image = nib.Nifti1Image(array, None if fault == "bare" else GRID.affine)
    if fault == "two":
        image.set_qform(np.eye(4), code=1)
    nib.save(image, path)
    data = path.read_bytes()
    if fault == "huge":
        path.write_bytes(data[:42] + np.int16([30000] * 3).tobytes() + data[48:])
    if fault == "cut":
        path.write_bytes(data[:5000])
    with pytest.raises(InputError, match=f"bad.nii.*{cause}"):
        read_volume(path)


def test_nrrd_without_spacing_is_refused(tmp_path):
    header = b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\n\n"
    (tmp_path / "mr.nrrd").write_bytes(header + bytes(range(8)))
    with pytest.raises(InputError, match="no 3D spacing"):
        read_volume(tmp_path / "mr.nrrd")


def test_a_prepared_mr_has_two_millimetre_voxels_zero_mean_and_unit_variance():
    grid = oblique_grid()
    image = MotionGrids().prepare(blob(grid, grid.centre + [6, -4, 2]))
    assert image.grid.shape == (60, 60, 60) and image.grid.spacing.tolist() == [2, 2, 2]
    assert (image.array.mean(), image.array.std()) == pytest.approx((0, 1), abs=1e-4)
    assert not image.array[~grid.contains(image.grid.points())].any()
    peak = image.grid.points()[image.array > 0.9 * image.array.max()].mean(axis=0)
    np.testing.assert_allclose(peak, grid.centre + [6, -4, 2], atol=0.5)


@pytest.mark.parametrize("peak", [1.0, 255.0])
def test_a_soft_mask_is_cut_at_half_its_peak(tmp_path, peak):
    grid = Grid.cube([0, 0, 0], 40, 1.0)
    soft = peak * blob(grid, [0.5] * 3, 8).array / 100
    write_volume(str(tmp_path / "m.nii.gz"), Volume(soft.round() if peak > 1 else soft, grid))
    volume = 4 / 3 * np.pi * (8 * np.sqrt(2 * np.log(2))) ** 3
    assert read_mask(str(tmp_path / "m.nii.gz")).array.sum() == pytest.approx(volume, rel=0.03)


def test_many_labels_and_resampled_zones_all_count():
    labels = np.arange(30.0)
    assert lesions_of(labels, "").tolist() == labels.tolist()
    zones = np.array([0, 0.4, 0.6, *[1] * 20, 1.5, *[2] * 20, 1.2, 0.3])
    assert lesions_of(zones, "").sum() == 43
