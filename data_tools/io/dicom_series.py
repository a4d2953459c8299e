"""Stacks a folder of DICOM slices, placing each by its own header."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydicom
import SimpleITK as sitk
from nibabel.affines import from_matvec
from pydicom.misc import is_dicom

from data_tools.errors import InputError, check_shape, reading
from data_tools.geometry import LPS_SIGNS
from data_tools.io.files import visible


class _Slice(NamedTuple):
    path: Path
    series: str
    shape: tuple[int, int]
    position: np.ndarray
    steps: np.ndarray  # (2, 3): from one column to the next, and from one row to the next


def read_dicom_series(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The array (column, row, slice) and its RAS affine."""
    files = [path for path in visible(folder) if path.is_file() and path.name != "DICOMDIR"]
    slices = [_header(path) for path in files if path.suffix.lower() == ".dcm" or is_dicom(path)]
    if len(slices) < 2:
        raise InputError(f"{folder}: holds fewer than two DICOM slices.")
    first = slices[0]
    if any(
        (one.series, one.shape) != (first.series, first.shape)
        or not np.allclose(one.steps, first.steps, atol=1e-3)
        for one in slices
    ):
        raise InputError(f"{folder}: holds several DICOM series. Keep one to a folder.")
    check_shape(folder, (*first.shape, len(slices)))
    slices.sort(key=lambda one: float(one.position @ np.cross(*first.steps)))
    positions = np.array([one.position for one in slices])
    step = (positions[-1] - positions[0]) / (len(slices) - 1)
    if np.abs(np.diff(positions, axis=0) - step).max() >= 0.05 * np.linalg.norm(step):
        raise InputError(f"{folder}: its slices are unevenly spaced: some are missing or repeated.")
    axes = np.column_stack([*first.steps, step])
    array = np.stack([_pixels(one.path) for one in slices], axis=-1)
    return array, from_matvec(LPS_SIGNS[:, None] * axes, LPS_SIGNS * positions[0])


def _header(path: Path) -> _Slice:
    with reading(path, "a DICOM slice"):
        header = pydicom.dcmread(path, stop_before_pixels=True)
        for tag in ("PixelSpacing", "ImagePositionPatient", "ImageOrientationPatient"):
            if not header.get(tag):
                raise InputError(f"{path}: has no {tag}, so its place in the patient is unknown.")
        directions = np.array(header.ImageOrientationPatient, float).reshape(2, 3)
        steps = directions * np.array(header.PixelSpacing, float)[::-1, None]
        position = np.array(header.ImagePositionPatient, float)
        shape = (header.Columns, header.Rows)
        return _Slice(path, header.get("SeriesInstanceUID", ""), shape, position, steps)


def _pixels(path: Path) -> np.ndarray:
    # ITK decodes the lossless JPEG that archives use, and applies the rescale slope.
    with reading(path, "a DICOM slice"):
        (pixels,) = sitk.GetArrayFromImage(sitk.ReadImage(str(path), imageIO="GDCMImageIO"))
        return pixels.T.astype(np.float32)
