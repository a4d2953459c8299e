"""NIfTI, NRRD and MetaImage files, as arrays in the type in which they were stored."""

import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from nibabel.affines import apply_affine, from_matvec

from data_tools.errors import InputError, check_shape
from data_tools.geometry import LPS_SIGNS
from data_tools.io.files import has_suffix

NIFTI_SUFFIXES, NRRD_SUFFIXES = (".nii", ".nii.gz"), (".nrrd", ".nhdr")
VOLUME_SUFFIXES = (*NIFTI_SUFFIXES, *NRRD_SUFFIXES, ".mha", ".mhd")
MM_PER_UNIT = {"unknown": 1.0, "mm": 1.0, "meter": 1000.0, "micron": 0.001}
_FORMS_APART_MM = 0.5


@dataclass(frozen=True, eq=False)
class StoredImage:
    array: np.ndarray  # (i, j, k, ...)
    affine: np.ndarray | None  # To mm, if the header gives a spacing.
    anatomical: bool = True  # Whether the affine's axes are RAS.


def read_image_file(path: Path) -> StoredImage:
    image = _read_nifti(path) if has_suffix(path, NIFTI_SUFFIXES) else _read_itk(path)
    array = image.array.reshape(image.array.shape + (1,) * (3 - image.array.ndim))
    return StoredImage(array, image.affine, image.anatomical)


def open_nifti(path: Path) -> Any:
    return nib.load(path, mmap=False)


def open_itk(path: Path) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    check_shape(path, (*reader.GetSize(), reader.GetNumberOfComponents()))
    return reader


def header_text(path: Path) -> bytes:
    """The start of an NRRD or MetaImage file."""
    with path.open("rb") as file:
        return file.read(2**18)


def _read_nifti(path: Path) -> StoredImage:
    image = open_nifti(path)
    check_shape(path, image.shape)
    unscaled = (image.dataobj.slope, image.dataobj.inter) == (1, 0)
    array = np.asarray(image.dataobj, None if unscaled else np.float32)
    unit = MM_PER_UNIT[image.header.get_xyzt_units()[0]]
    forms = [image.header.get_sform(coded=True), image.header.get_qform(coded=True)]
    affines = [np.diag([unit, unit, unit, 1]) @ affine for affine, code in forms if code]
    if not affines:
        return StoredImage(array, None)
    corners = list(product(*((0, length) for length in (*image.shape, 1, 1)[:3])))
    apart = apply_affine(affines[0], corners) - apply_affine(affines[-1], corners)
    if (worst := np.linalg.norm(apart, axis=1).max()) > _FORMS_APART_MM:
        raise InputError(
            f"{path}: its sform and qform disagree by up to {worst:.1f} mm, so programs place it "
            "differently. Copy the right one over the other."
        )
    return StoredImage(array, affines[0])


def _read_itk(path: Path) -> StoredImage:
    reader, header = open_itk(path), header_text(path)
    if reader.GetDimension() > 3 or reader.GetNumberOfComponents() != 1:
        raise InputError(f"{path}: is not one scalar volume.")
    image = reader.Execute()
    array = sitk.GetArrayViewFromImage(image).T
    # ITK ignores NRRD's units, assumes 1 mm where there is no spacing, and LPS where no space.
    units = re.search(rb"(?im)^space units:(.*)$", header)
    if units and set(re.findall(rb"\w+", units[1])) - {b"mm"}:
        raise InputError(f"{path}: its space units are not mm. Export it again in mm.")
    if not re.search(rb"(?im)^(space directions|ElementSpacing|ElementSize) *[:=]", header):
        return StoredImage(array, None)
    dimensions, axes, origin = image.GetDimension(), np.eye(3), np.zeros(3)
    directions = np.reshape(image.GetDirection(), (dimensions, dimensions))
    axes[:dimensions, :dimensions] = directions * image.GetSpacing()
    origin[:dimensions] = image.GetOrigin()
    named = re.search(rb"(?im)^space: *(left|right|[LR][AP]S)", header)
    if dimensions == 3 and (named or not has_suffix(path, NRRD_SUFFIXES)):
        return StoredImage(array, from_matvec(LPS_SIGNS[:, None] * axes, LPS_SIGNS * origin))
    return StoredImage(array, from_matvec(axes, origin), anatomical=False)
