"""Chooses the reader for a file of ultrasound frames, or a folder of them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from data_tools.errors import InputError, reading
from data_tools.geometry import Grid
from data_tools.io.dicom import dicom_files, is_dicom_file, read_dicom
from data_tools.io.files import has_suffix, report_left_out, visible
from data_tools.io.frames import Frames, by_number_in_name, stacked
from data_tools.io.image_files import VOLUME_SUFFIXES, read_image_file
from data_tools.io.pictures import HDF5_SUFFIXES, PICTURE_SUFFIXES, read_hdf5, read_picture
from data_tools.io.sequences import is_sequence, read_sequence
from data_tools.io.text import binary_kind, read_matrix
from data_tools.settings import SweepGeometry


def is_sweep(path: Path) -> bool:
    known = (*PICTURE_SUFFIXES, *HDF5_SUFFIXES, *VOLUME_SUFFIXES)
    return (path.is_file() and has_suffix(path, known)) or is_dicom_file(path)


def read_frames(path: Path, geometry: SweepGeometry, as_labels: bool = False) -> Frames:
    calibration = read_matrix(geometry.image_to_probe) if geometry.image_to_probe else None
    with reading(path, "an ultrasound image"):
        if path.is_file() and has_suffix(path, VOLUME_SUFFIXES) and is_sequence(path):
            stored = read_sequence(path, calibration)
        elif calibration is not None:
            raise InputError(f"{path}: is no PLUS sequence, so leave out --image_to_probe.")
        elif dicom_files(path):
            stored = read_dicom(path, given_spacing(geometry))
            others = [one for one in visible(path) if binary_kind(one) and not is_dicom_file(one)]
            report_left_out(path, others, "not DICOM, as the others are")
        elif path.is_dir():
            if not (files := [one for one in visible(path) if is_sweep(one)]):
                raise InputError(f"{path}: holds no images.")
            others = [one for one in visible(path) if one.is_dir() or binary_kind(one)]
            report_left_out(path, [one for one in others if not is_sweep(one)], "not frames")
            read = partial(read_frames, geometry=geometry, as_labels=as_labels)
            stored = stacked(path, by_number_in_name(path, files), read)
        elif has_suffix(path, VOLUME_SUFFIXES):
            stored = _read_volume_file(path)
        elif has_suffix(path, HDF5_SUFFIXES):
            stored = read_hdf5(path)
        elif has_suffix(path, PICTURE_SUFFIXES):
            stored = read_picture(path, as_labels)
        else:
            raise InputError(
                f"{path}: is {binary_kind(path) or 'of an unknown kind'}, not PNG, JPEG, TIFF, "
                "DICOM, NIfTI, NRRD, MetaImage or HDF5."
            )
        if not all(np.isfinite(frame).all() for frame in stored.pixels):
            raise InputError(f"{path}: holds NaN or infinite values.")
    return stored


def _read_volume_file(path: Path) -> Frames:
    image = read_image_file(path)
    if any(length > 1 for length in image.array.shape[3:]):
        raise InputError(f"{path}: has shape {image.array.shape}; one scalar volume is needed.")
    array = image.array.reshape(image.array.shape[:3])
    if image.affine is None:
        return Frames(array.T)
    frames = Frames.of_volume(array, Grid(array.shape, image.affine).affine, image.anatomical)
    return frames if image.anatomical or len(frames.pixels) > 1 else replace(frames, poses=None)


def given_spacing(geometry: SweepGeometry) -> np.ndarray | None:
    if len(geometry.spacing_mm) > 2 or min(geometry.spacing_mm, default=1) <= 0:
        raise InputError("The spacing must be one positive value, or two for x and y.")
    return np.broadcast_to(np.array(geometry.spacing_mm, float), 2) if geometry.spacing_mm else None
