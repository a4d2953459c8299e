"""Reads ultrasound images, sweeps and masks, whatever their format."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from nibabel.orientations import aff2axcodes, io_orientation
from numpy.typing import ArrayLike
from PIL import Image, ImageSequence
from pydicom.misc import is_dicom

from data_tools.errors import InputError, check_shape, reading
from data_tools.geometry import Grid, Volume
from data_tools.io.files import visible
from data_tools.io.tables import Row
from data_tools.io.ultrasound_dicom import read_ultrasound_dicom
from data_tools.settings import SweepGeometry
from data_tools.volumes import VOLUME_SUFFIXES, has_suffix, label_values, read_stored

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
_HDF5_SUFFIXES = (".h5", ".hdf5")
_SPACING_LIMITS_MM = (0.01, 5.0)


@dataclass(frozen=True, eq=False)
class Sweep:
    """Frames as stored: x is the column, y the row, and (0, 0) the centre of the first pixel."""

    frames: np.ndarray  # (frames, rows, columns)
    spacing: np.ndarray  # mm along x and y; one number serves for both.
    grid: Grid | None = None  # From (x, y, frame) to RAS mm, if the file says.

    def __post_init__(self) -> None:
        object.__setattr__(self, "spacing", np.broadcast_to(np.array(self.spacing, float), 2))

    @property
    def to_screen(self) -> np.ndarray:
        """The flip or swap of (x, y) that shows the front at the top and the left on the right."""
        if self.grid is None:
            return np.eye(2)
        matrix = np.zeros((2, 2))
        for stored, (axis, sign) in enumerate(io_orientation(self.grid.affine)[:2]):
            matrix[int(axis), stored] = -sign
        return matrix

    def volume(self) -> Volume:
        if self.grid is None:
            raise ValueError("this sweep has no position in space")
        return Volume(self.frames.T, self.grid)


def is_sweep(path: Path) -> bool:
    known = (*_PICTURE_SUFFIXES, *_HDF5_SUFFIXES, *VOLUME_SUFFIXES, ".dcm")
    return (
        path.is_file() and path.name != "DICOMDIR" and (has_suffix(path, known) or is_dicom(path))
    )


def row_spacing(row: Row) -> tuple[float, ...] | None:
    if row.text("spacing_x_mm") or row.text("spacing_y_mm"):
        return row.number("spacing_x_mm"), row.number("spacing_y_mm")
    column = next((name for name in ("spacing_mm", "spacing") if row.text(name)), None)
    return (row.number(column),) if column else None


def read_sweep(path: Path | str, spacing_mm: ArrayLike | None = None) -> Sweep:
    """`spacing_mm`, one value or (x, y), is for files that do not state their own."""
    path = Path(path)
    frames, spacing, grid = _read(path)
    if spacing_mm is not None and np.size(spacing_mm):
        if np.size(spacing_mm) > 2:
            raise InputError("The spacing must be one value, or two for x and y.")
        given = np.broadcast_to(np.array(spacing_mm, float), 2)
        if spacing is not None and not np.allclose(given, spacing, rtol=0.01):
            raise InputError(
                f"{path}: states a spacing of {spacing.round(4)} mm, but {given} was given. "
                "Leave the spacing out, or correct the file."
            )
        spacing = given if spacing is None else spacing
    if spacing is None:
        raise InputError(
            f"{path}: states no pixel spacing, or one that does not fit its image. "
            "Give it in the table's spacing_mm column, or to detection as --spacing_mm."
        )
    low, high = _SPACING_LIMITS_MM
    if not ((spacing >= low) & (spacing <= high)).all():
        raise InputError(f"{path}: a spacing of {spacing} is not from {low} to {high} mm a pixel.")
    return Sweep(frames, spacing, grid)


def read_stack(path: Path | str, geometry: SweepGeometry) -> Sweep:
    """A sweep, or a folder of its frames in the order of their names, given a place in space.

    Frames with no geometry of their own are taken as parallel axial slices, front at the top,
    each `frame_step_mm` nearer the head than the last.
    """
    path = Path(path)
    files = [one for one in visible(path) if is_sweep(one)] if path.is_dir() else [path]
    parts = [read_sweep(one, geometry.spacing_mm) for one in files]
    if len(parts) == 1 and parts[0].grid:
        _check_agrees(path, parts[0].grid, geometry)
        return parts[0]
    if not geometry.frame_step_mm or not geometry.patient_right_on:
        raise InputError(
            f"{path}: has no position in space. Pass --frame_step_mm, and --patient_right_on=left "
            "or right for the side of the screen. A wrong side mirrors every target."
        )
    if not parts or any(
        one.grid
        or one.frames.shape[1:] != parts[0].frames.shape[1:]
        or not np.allclose(one.spacing, parts[0].spacing)
        for one in parts
    ):
        raise InputError(f"{path}: --frame_step_mm needs 2D frames of one size and spacing.")
    frames, spacing = np.concatenate([one.frames for one in parts]), parts[0].spacing
    signs = [1 if geometry.patient_right_on == "right" else -1, -1]
    affine = np.diag([*signs * spacing, geometry.frame_step_mm, 1])
    return Sweep(frames, spacing, Grid(frames.shape[::-1], affine))


def _check_agrees(path: Path, grid: Grid, geometry: SweepGeometry) -> None:
    step = np.copysign(grid.spacing[2], grid.affine[2, 2])
    if geometry.frame_step_mm is not None and not np.isclose(geometry.frame_step_mm, step, 0.01):
        raise InputError(
            f"{path}: states a step of {step:.4g} mm, but --frame_step_mm is "
            f"{geometry.frame_step_mm:g}. Leave the flag out, or correct the file."
        )
    columns_run_to = aff2axcodes(grid.affine)[0]
    if geometry.patient_right_on and columns_run_to != geometry.patient_right_on[0].upper():
        raise InputError(
            f"{path}: states that its columns run to {columns_run_to}, against "
            "--patient_right_on. Leave the flag out, or correct the file."
        )


def read_sweep_mask(path: Path, sweep: Sweep) -> np.ndarray:
    """The gland in each of the sweep's frames. A mask with a place in space is put there."""
    frames, _, grid = _read(path)
    lossy = has_suffix(path, (".jpg", ".jpeg"))
    mask = frames > frames.max() / 2 if lossy else label_values(frames) > 0
    if grid and sweep.grid and not grid.matches(sweep.grid):
        return Volume(mask.T, grid).at(sweep.grid.points(), outside=0.0).T > 0.5
    if mask.shape[1:] != sweep.frames.shape[1:] or len(mask) not in (1, len(sweep.frames)):
        raise InputError(f"{path}: has shape {mask.shape}, but its image {sweep.frames.shape}.")
    return mask


def _read(path: Path) -> tuple[np.ndarray, np.ndarray | None, Grid | None]:
    spacing = affine = None
    with reading(path, "an ultrasound image"):
        if has_suffix(path, VOLUME_SUFFIXES):
            array, affine = read_stored(path)
            frames = array.T
        elif has_suffix(path, _HDF5_SUFFIXES):
            frames, spacing, affine = _read_hdf5(path)
        elif has_suffix(path, _PICTURE_SUFFIXES):
            frames = _read_picture(path)
        elif is_sweep(path):
            frames, spacing = read_ultrasound_dicom(path)
        else:
            raise InputError(f"{path}: is not PNG, JPEG, TIFF, DICOM, NIfTI, NRRD or HDF5.")
        if not np.isfinite(frames).all():
            raise InputError(f"{path}: holds NaN or infinite values.")
        if affine is None:
            return frames, spacing, None
        # Frames are the axial slices, whichever axis they were stored along.
        axial = int(np.flatnonzero(io_orientation(affine)[:, 0] == 2)[0])
        order = [axis for axis in range(3) if axis != axial] + [axial]
        array = frames.T.transpose(order)
        if min(array.shape[:2]) < 2:
            raise InputError(f"{path}: its header says that it is not an axial image.")
        grid = Grid(array.shape, affine[:, [*order, 3]])
        return array.T, grid.spacing[:2], grid


def _read_picture(path: Path) -> np.ndarray:
    with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
        image = Image.open(path, formats=["PNG", "JPEG", "TIFF", "BMP"])
    with image:
        check_shape(path, (getattr(image, "n_frames", 1), *image.size))
        if image.format == "JPEG" and image.getexif().get(0x0112, 1) != 1:
            raise InputError(
                f"{path}: has an EXIF rotation, which programs apply differently. Save it as PNG."
            )
        return np.stack([np.asarray(page.convert("F")) for page in ImageSequence.Iterator(image)])


def _read_hdf5(path: Path) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    with h5py.File(path) as file:
        datasets: dict[str, h5py.Dataset] = {}
        file.visititems(
            lambda name, item: datasets.update({name: item} if hasattr(item, "shape") else {})
        )
        if any(one.external or one.is_virtual for one in datasets.values()):
            raise InputError(f"{path}: keeps its data in other files. Save it as one file.")
        images = [one for name, one in datasets.items() if one.ndim in (2, 3) and name != "affine"]
        dataset = datasets.get("frames", images[0] if len(images) == 1 else None)
        if dataset is None or dataset.ndim not in (2, 3):
            raise InputError(f"{path}: needs a dataset `frames` of shape (frames, rows, columns).")
        for one in (dataset, *(datasets[n] for n in ("affine", "spacing_mm") if n in datasets)):
            check_shape(path, one.shape)
        given = {**datasets, **file.attrs, **dataset.attrs}
        spacing, affine = (
            np.array(given[name], float) if name in given else None
            for name in ("spacing_mm", "affine")
        )
        frames = np.asarray(dataset, np.float32).reshape(-1, *dataset.shape[-2:])
    return frames, None if spacing is None else np.broadcast_to(spacing, 2), affine
