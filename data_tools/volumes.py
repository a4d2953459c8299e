"""Reads and writes volumes and fields: NIfTI, NRRD, MetaImage and DICOM series."""

import re
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import SimpleITK as sitk
from nibabel.affines import from_matvec

from data_tools.errors import InputError, check_shape, reading
from data_tools.geometry import LPS_SIGNS, Grid, Volume
from data_tools.io.dicom_series import read_dicom_series
from data_tools.io.files import atomic_file, visible

NIFTI_SUFFIXES = (".nii", ".nii.gz")
VOLUME_SUFFIXES = (*NIFTI_SUFFIXES, ".nrrd", ".nhdr", ".mha", ".mhd")
_DISPLACEMENT_INTENT = 1006
# More whole values than this, up to at least a percentage's, are a soft edge.
_MOST_LABELS, _LEAST_SOFT_PEAK = 16, 100
_MM_PER_UNIT = {"unknown": 1.0, "mm": 1.0, "meter": 1000.0, "micron": 0.001}


def has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def find_volume(folder: Path, stem: str) -> Path | None:
    """`stem.*` in a volume format, or a folder `stem` of DICOM slices."""
    found = [
        path
        for path in visible(folder)
        if path.name.lower().partition(".")[0] == stem
        and (path.is_dir() or has_suffix(path, VOLUME_SUFFIXES))
    ]
    if len(found) > 1:
        raise InputError(f"{folder}: holds {' and '.join(p.name for p in found)}. Keep one.")
    return found[0] if found else None


def require_volume(folder: Path, stem: str) -> Path:
    path = find_volume(folder, stem)
    if path is None:
        raise InputError(
            f"{folder}: has no {stem}.nii.gz, {stem}.nrrd, {stem}.mha or DICOM folder {stem}/."
        )
    return path


def read_array(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """An image as (i, j, k, ...), with its affine if the file gives it a place in the patient."""
    with reading(path, "an image"):
        affine: np.ndarray | None
        if path.is_dir():
            array, affine = read_dicom_series(path)
        elif has_suffix(path, NIFTI_SUFFIXES):
            array, affine = _read_nifti(path)
        elif has_suffix(path, VOLUME_SUFFIXES):
            array, affine = _read_itk(path)
        else:
            raise InputError(f"{path}: is not NIfTI, NRRD, MetaImage or a folder of DICOM slices.")
        array = array.reshape(array.shape + (1,) * (3 - array.ndim))
        return array, None if affine is None else _placed(path, array, affine).grid.affine


def read_stored(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """`read_array` for one scalar image, (i, j, k)."""
    array, affine = read_array(path)
    if any(length > 1 for length in array.shape[3:]):
        raise InputError(f"{path}: has shape {array.shape}; one scalar volume is needed.")
    return array.reshape(array.shape[:3]), affine


def read_channels(path: Path) -> list[Volume]:
    """One volume, or each of those that are stacked along further axes."""
    stack = _placed(path, *read_array(path))
    channels = np.moveaxis(stack.array.reshape(*stack.grid.shape, -1), -1, 0)
    return [Volume(channel, stack.grid) for channel in channels]


def read_volume(path: Path | str) -> Volume:
    """A scalar 3D image, in the axis order in which it was stored."""
    path = Path(path)
    return _placed(path, *read_stored(path))


def label_values(array: np.ndarray) -> np.ndarray:
    """Whole labels, or a soft mask cut halfway up to its lowest plateau, or else to its peak."""
    values, counts = np.unique(array[array > 0], return_counts=True)
    if (values % 1).any():
        plateaus = values[(values % 1 == 0) & (counts > 0.02 * counts.sum())]
        return (array > [*plateaus, values[-1]][0] / 2).astype(np.int32)
    if len(values) > _MOST_LABELS and values[-1] >= _LEAST_SOFT_PEAK:
        return (array > values[-1] / 2).astype(np.int32)
    return array.astype(np.int32)


def as_mask(path: Path, labels: Volume) -> Volume:
    """Every label above zero counts, so zonal masks give the whole gland."""
    mask = label_values(labels.array) > 0
    if not mask.any():
        raise InputError(f"{path}: the mask is empty.")
    return Volume(mask, labels.grid)


def read_mask(path: Path | str) -> Volume:
    path = Path(path)
    return as_mask(path, read_volume(path))


def read_mask_in(path: Path, image: Volume, least: float = 0.95) -> Volume:
    """A mask of which the share `least` must lie in the image."""
    mask = read_mask(path)
    inside = image.grid.contains(mask.points_inside()).mean()
    if inside < least:
        raise InputError(
            f"{path}: only {inside:.0%} of the mask lies in its MR. Check that they are of the "
            "same scan and that the mask kept its origin and orientation."
        )
    return mask


def is_field(path: Path) -> bool:
    with reading(path, "NIfTI"):
        shape = _open_nifti(path).shape
    return len(shape) > 3 and shape[-1] == 3


def read_field(path: Path | str, vector_frame: str | None = None) -> Volume:
    """Intent 1006 means RAS vectors. Any other file needs its `vector_frame` stated."""
    path = Path(path)
    with reading(path, "a NIfTI field"):
        array, affine = _read_nifti(path)
        if array.shape[3:] not in ((1, 3), (3,)):
            raise InputError(f"{path}: has shape {array.shape}; a field is (X, Y, Z, 1, 3).")
        header = _open_nifti(path).header
        vectors = array.reshape(*array.shape[:3], 3) * _MM_PER_UNIT[header.get_xyzt_units()[0]]
        if header["intent_code"] != _DISPLACEMENT_INTENT:
            if vector_frame is None:
                raise InputError(
                    f"{path}: its intent code is {header['intent_code']}, not 1006, so the frame "
                    "of its vectors is unknown. Pass --vector_frame=lps (ITK, ANTs) or ras."
                )
            if vector_frame == "lps":
                vectors = vectors * LPS_SIGNS
        return _placed(path, vectors.astype(np.float32), affine)


def write_volume(path: Path | str, volume: Volume) -> None:
    """NIfTI. A field becomes (X, Y, Z, 1, 3) with intent 1006."""
    path = Path(path)
    vectors = volume.array.ndim == 4
    array = volume.array[:, :, :, None].astype(np.float32) if vectors else volume.array
    image = nib.Nifti1Image(array, volume.grid.affine)
    image.set_sform(volume.grid.affine, code="scanner")
    image.set_qform(volume.grid.affine, code="scanner")
    if not np.allclose(image.get_qform(), volume.grid.affine, atol=1e-3):
        image.set_qform(None, code="unknown")  # A quaternion cannot hold shear.
    image.header.set_xyzt_units("mm")
    if vectors:
        image.header.set_intent(_DISPLACEMENT_INTENT)
    with atomic_file(path) as partial:
        nib.save(image, partial)


def to_itk(volume: Volume) -> sitk.Image:
    """In ITK's LPS. A field becomes an image of float64 vectors."""
    vectors = volume.array.ndim == 4
    array = volume.array * LPS_SIGNS if vectors else volume.array
    image = sitk.GetImageFromArray(array.swapaxes(0, 2), vectors)
    origin, spacing, direction = _itk_geometry(volume.grid)
    image.SetOrigin(origin)
    image.SetSpacing(spacing)
    image.SetDirection(direction)
    return image


def resample_by(image: Volume, transform: sitk.Transform, grid: Grid) -> Volume:
    """`transform` takes each point of `grid` to its place in `image`."""
    source = to_itk(Volume(image.array.astype(np.float32, copy=False), image.grid))
    size = [int(length) for length in grid.shape]
    moved = sitk.Resample(source, size, transform, sitk.sitkLinear, *_itk_geometry(grid))
    return Volume(sitk.GetArrayFromImage(moved).T, grid)


def _itk_geometry(grid: Grid) -> tuple[list[float], list[float], list[float]]:
    placing = LPS_SIGNS[:, None] * grid.affine[:3]
    direction = placing[:, :3] / grid.spacing
    return placing[:, 3].tolist(), grid.spacing.tolist(), direction.ravel().tolist()


def _placed(path: Path, array: np.ndarray, affine: np.ndarray | None) -> Volume:
    if affine is None:
        raise InputError(
            f"{path}: its header gives no 3D spacing and orientation (sform or qform, space "
            "directions, ElementSpacing). Export it again with its geometry."
        )
    if not np.isfinite(array).all():
        raise InputError(f"{path}: holds NaN or infinite values.")
    return Volume(array, Grid(array.shape[:3], affine))


def _open_nifti(path: Path) -> Any:
    return nib.load(path)


def _read_nifti(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    image = _open_nifti(path)
    check_shape(path, image.shape)
    forms = [image.header.get_sform(coded=True), image.header.get_qform(coded=True)]
    affines = [affine for affine, code in forms if code]
    array = np.asarray(image.dataobj, np.float32)
    if not affines:
        return array, None
    if not np.allclose(affines[0], affines[-1], atol=0.02):
        raise InputError(
            f"{path}: its sform and qform disagree, so programs place it differently. "
            "Copy the right one over the other."
        )
    unit = _MM_PER_UNIT[image.header.get_xyzt_units()[0]]
    return array, np.diag([unit, unit, unit, 1]) @ affines[0]


def _read_itk(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    check_shape(path, (*reader.GetSize(), reader.GetNumberOfComponents()))
    if reader.GetDimension() > 3 or reader.GetNumberOfComponents() != 1:
        raise InputError(f"{path}: is not one scalar volume.")
    image = reader.Execute()
    array = sitk.GetArrayFromImage(image).T.astype(np.float32)
    if not _declares_geometry(path):
        return array, None
    if image.GetDimension() == 2:
        image = sitk.JoinSeries(image)
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    return array, from_matvec(LPS_SIGNS[:, None] * axes, LPS_SIGNS * image.GetOrigin())


def _declares_geometry(path: Path) -> bool:
    """ITK assumes 1 mm where a header gives no spacing, and ignores NRRD's units."""
    with path.open("rb") as file:
        header = file.read(2**18)
    units = re.search(rb"(?im)^space units:(.*)$", header)
    if units and set(re.findall(rb"\w+", units[1])) - {b"mm"}:
        raise InputError(f"{path}: its space units are not mm. Export it again in mm.")
    return bool(re.search(rb"(?im)^(space directions|ElementSpacing|ElementSize) *[:=]", header))
