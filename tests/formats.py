"""Writes files as scanners and other programs do."""

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import uid

from data_tools.geometry import LPS_SIGNS


def item(**values):
    dataset = pydicom.Dataset()
    dataset.update(values)
    return dataset


def write_dicom(path, pixels=None, syntax=None, **values):
    one = item(**{"SOPClassUID": uid.UltrasoundImageStorage, "SeriesInstanceUID": "1.2.3"} | values)
    one.SOPInstanceUID, one.file_meta = uid.generate_uid(), pydicom.dataset.FileMetaDataset()
    one.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    if pixels is not None:
        one.set_pixel_data(np.ascontiguousarray(pixels), "MONOCHROME2", 8 * pixels.itemsize)
    if syntax:
        one.compress(syntax)
    path.parent.mkdir(exist_ok=True)
    one.save_as(path, enforce_file_format=True)
    return path


def placing(grid, k):
    axes = LPS_SIGNS[:, None] * grid.affine[:3, :3] / grid.spacing
    return {
        "ImagePositionPatient": (LPS_SIGNS * grid.to_mm([0, 0, k])).round(6).tolist(),
        "ImageOrientationPatient": axes.T[:2].ravel().round(8).tolist(),
        "PixelSpacing": grid.spacing[1::-1].round(6).tolist(),
    }


def write_series(folder, volume, **values):
    """The files' names are in no order."""
    for name, k in enumerate(np.random.default_rng(0).permutation(volume.grid.shape[2])):
        given = {"SOPClassUID": uid.MRImageStorage} | placing(volume.grid, k) | values
        write_dicom(folder / f"IM{name}", np.uint16(volume.array[:, :, k].T), **given)
    return folder


def region(left, top, right, bottom, mm=0.5, kind=1):
    corners = {"MinX0": left, "MinY0": top, "MaxX1": right, "MaxY1": bottom}
    return item(
        **{f"RegionLocation{name}": value for name, value in corners.items()},
        **{f"PhysicalUnits{axis}Direction": 3 for axis in "XY"},
        **{f"PhysicalDelta{axis}": mm / 10 for axis in "XY"},
        RegionSpatialFormat=1,
        RegionDataType=kind,
    )


def write_plus(path, frames, orientation="MF", **fields):
    """Each field has a matrix or a status for each frame."""
    image = sitk.GetImageFromArray(frames)
    image.SetMetaData("UltrasoundImageOrientation", orientation)
    for name, values in fields.items():
        for index, value in enumerate(values):
            text = value if isinstance(value, str) else " ".join(map(str, value.ravel()))
            image.SetMetaData(f"Seq_Frame{index:04d}_{name}", text)
    sitk.WriteImage(image, path)
    return path
