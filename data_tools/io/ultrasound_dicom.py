"""Ultrasound DICOM. Only pixels and spacing leave this module: nothing about the patient does."""

import warnings
from pathlib import Path

import numpy as np
import pydicom
from pydicom.pixels import apply_color_lut

from data_tools.errors import InputError, check_shape

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_FORMAT_2D, _CENTIMETRES = 1, 3


def read_ultrasound_dicom(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Grey frames (frames, rows, columns), and their (x, y) spacing if it can be trusted."""
    # pydicom quotes header values in its warnings and errors, so neither is passed on.
    try:
        with warnings.catch_warnings(action="ignore"):
            dataset = pydicom.dcmread(path)
            shape = (int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns)
            check_shape(path, shape)
            return _calibrated(dataset, _grey(dataset, shape))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path}: cannot be read as a DICOM image; it may be truncated, or compressed with "
            f"a codec that is not installed ({type(error).__name__})."
        ) from None


def _grey(dataset: pydicom.Dataset, shape: tuple[int, int, int]) -> np.ndarray:
    frames = np.empty(shape, np.float32)
    for index, pixels in enumerate(dataset.pixel_array.reshape(*shape, -1)):
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            pixels = apply_color_lut(pixels[..., 0], dataset)
        frames[index] = pixels[..., 0] if pixels.shape[-1] == 1 else pixels[..., :3] @ LUMA
    return frames.max() - frames if dataset.PhotometricInterpretation == "MONOCHROME1" else frames


def _calibrated(
    dataset: pydicom.Dataset, frames: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    regions = [
        region
        for region in dataset.get("SequenceOfUltrasoundRegions", [])
        if region.RegionSpatialFormat == _FORMAT_2D
        and region.PhysicalUnitsXDirection == region.PhysicalUnitsYDirection == _CENTIMETRES
    ]
    if not regions:
        row_then_column = dataset.get("PixelSpacing")
        return frames, np.array(row_then_column, float)[::-1] if row_then_column else None
    tissue = np.zeros(frames.shape[1:], bool)
    for region in regions:
        right, bottom = region.RegionLocationMaxX1, region.RegionLocationMaxY1
        if right > dataset.Columns or bottom > dataset.Rows:
            return frames, None  # The image was resized after the regions were written.
        tissue[region.RegionLocationMinY0 : bottom + 1, region.RegionLocationMinX0 : right + 1] = 1
    # Scanners print the patient's name round the tissue.
    frames[:, ~tissue] = frames.min()
    spacings = 10 * np.abs([[region.PhysicalDeltaX, region.PhysicalDeltaY] for region in regions])
    return frames, spacings[0] if np.allclose(spacings, spacings[0], rtol=1e-3) else None
