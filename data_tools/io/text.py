"""Text as editors and spreadsheets save it, and a name for whatever is not text."""

import re
from pathlib import Path

import numpy as np

from data_tools.errors import MAX_TEXT_BYTES, InputError, check_bytes, reading

_KINDS = {
    (".nii", ".nii.gz"): "a NIfTI image",
    (".nrrd", ".nhdr"): "an NRRD image",
    (".mha", ".mhd"): "a MetaImage",
    (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp"): "a picture",
    (".dcm", ".dicom", ".ima"): "a DICOM file",
    (".h5", ".hdf5"): "an HDF5 file",
    (".avi", ".mp4", ".mov", ".wmv"): "a video",
    (".npy", ".npz", ".mat"): "an array with no geometry",
    (".stl", ".obj", ".ply", ".vtp"): "a surface mesh",
    (".xlsx", ".xlsm"): "an Excel workbook",
    (".xls", ".ods", ".numbers"): "a spreadsheet that is not .xlsx",
    (".zip", ".mrb", ".tar", ".gz", ".7z"): "an archive",
}


def binary_kind(path: Path) -> str | None:
    """What the file's name says that it is, if that is not text."""
    name = path.name.lower()
    return next((kind for suffixes, kind in _KINDS.items() if name.endswith(suffixes)), None)


def read_text(path: Path, wanted: str, limit: int = MAX_TEXT_BYTES) -> str:
    """By its byte-order mark, or else as UTF-8, or else as Windows-1252."""
    from bs4.dammit import UnicodeDammit

    if kind := binary_kind(path):
        raise InputError(f"{path}: is {kind}, not {wanted}.")
    check_bytes(path, limit)
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise InputError(f"{path}: holds binary data, not {wanted}.")
    return text


def read_numbers(path: Path, count: int, wanted: str) -> np.ndarray:
    """Between spaces, commas or semicolons. Where commas separate nothing, they are decimal."""
    with reading(path, wanted):
        text = re.sub(r"#.*|[][()]", " ", read_text(path, wanted, 2**20))
        text = text.replace("\N{MINUS SIGN}", "-")
        words = [word.strip(",") for word in re.split(r"[\s;]+", text) if word.strip(",")]
        if len(words) != count:
            words = [part for word in words for part in word.split(",")]
        numbers = np.array([word.replace(",", ".") for word in words], float)
    if len(numbers) != count or not np.isfinite(numbers).all():
        raise InputError(f"{path}: must hold {wanted}: {count} finite numbers.")
    return numbers


def read_matrix(path: Path) -> np.ndarray:
    matrix = read_numbers(path, 16, "a 4 x 4 matrix").reshape(4, 4)
    if not np.allclose(matrix[3], [0, 0, 0, 1]):
        raise InputError(f"{path}: the last row of the matrix must be 0 0 0 1.")
    return matrix
