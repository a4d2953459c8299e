"""Finds paired scans in the folders of DeepReg and of the muRegPro challenge."""

from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from nibabel.affines import from_matvec

from data_tools.errors import InputError, Problems, check_shape, reading
from data_tools.geometry import Grid, Volume, axis_directions
from data_tools.io.files import has_suffix, visible
from data_tools.io.image_files import NIFTI_SUFFIXES
from data_tools.settings import Settings, required, setting
from data_tools.volumes import read_array

HEADER = "header"


@dataclass(frozen=True, kw_only=True)
class LayoutSettings(Settings):
    axes: tuple[str, ...] = required(
        "Where the arrays' three axes run to, such as PLS for posterior, left and superior; or "
        "`header` if the headers are right. Give two values if MR and ultrasound differ."
    )
    moving: str = setting("mr", "What DeepReg's moving images are.", choices=("mr", "ultrasound"))
    spacing_mm: tuple[float, ...] = setting(
        (), "Spacing, or one for each axis, of files that state none.", within=(0.01, 20)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.axes) not in (1, 2) or len(self.spacing_mm) not in (0, 1, 3):
            raise InputError("--axes takes one or two values, and --spacing_mm one or three.")
        for axes in self.axes:
            if axes.lower() != HEADER:
                axis_directions(axes, "--axes")


@dataclass(frozen=True)
class Stored:
    """A NIfTI file, or one dataset of an HDF5 file."""

    path: Path
    key: str | None = None

    def __str__(self) -> str:
        return f"{self.path}, dataset {self.key}" if self.key else str(self.path)

    def read(self, axes: str, spacing_mm: tuple[float, ...]) -> list[Volume]:
        """The channels, placed as `axes` says."""
        array, affine = (self._dataset(), None) if self.key else read_array(self.path)
        if array.ndim < 3 or not np.isfinite(array).all():
            raise InputError(f"{self}: is not a 3D image of finite values.")
        stated = None if affine is None else Grid(array.shape[:3], affine).spacing
        if stated is not None and spacing_mm and not np.allclose(stated, spacing_mm, rtol=0.01):
            raise InputError(f"{self}: states a spacing of {stated.round(4)} mm, not {spacing_mm}.")
        if axes.lower() != HEADER:
            if stated is None and not spacing_mm:
                raise InputError(f"{self}: states no spacing. Pass --spacing_mm.")
            directions = axis_directions(axes, "--axes")
            affine = from_matvec(directions * (spacing_mm if stated is None else stated))
        if affine is None:
            raise InputError(f"{self}: states no orientation. Name the axes in --axes.")
        grid = Grid(array.shape[:3], affine)
        return [Volume(one, grid) for one in np.moveaxis(array.reshape(*grid.shape, -1), -1, 0)]

    def _dataset(self) -> np.ndarray:
        with reading(self.path, "HDF5"), h5py.File(self.path) as file:
            dataset = file[self.key]
            if dataset.external or dataset.is_virtual or dataset.file != file:
                raise InputError(f"{self}: keeps its data in other files. Save it as one file.")
            check_shape(self.path, dataset.shape)
            return np.asarray(dataset, np.float32)


@dataclass(frozen=True)
class StoredScan:
    image: Stored
    labels: Stored  # Channel 0 is the gland, and each further channel a landmark.


def find_pairs(folder: Path, moving: str = "mr") -> dict[str, tuple[StoredScan, StoredScan]]:
    """The MR and the ultrasound of each pair, in `folder` or in its splits, such as `train`."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder.")
    layouts = [("moving", "fixed") if moving == "mr" else ("fixed", "moving"), ("mr", "us")]
    found, problems = [], Problems()
    for split in [folder, *(path for path in visible(folder) if path.is_dir())]:
        for scans in layouts:
            names = [f"{scan}_{kind}" for scan in scans for kind in ("images", "labels")]
            parts = {name: _entries(split / name) for name in names}
            for pair in dict.fromkeys(pair for part in parts.values() for pair in part):
                if missing := [name for name in names if pair not in parts[name]]:
                    problems.messages.append(f"{split}: {pair} is not in {' or '.join(missing)}.")
                    continue
                four = [parts[name][pair] for name in names]
                found.append((split.name, pair, (StoredScan(*four[:2]), StoredScan(*four[2:]))))
    problems.raise_if_any()
    if not found:
        raise InputError(
            f"{folder}: has neither DeepReg's moving_images, moving_labels, fixed_images and "
            "fixed_labels, nor muRegPro's mr_images, mr_labels, us_images and us_labels."
        )
    distinct = len({pair for _, pair, _ in found}) == len(found)
    return {pair if distinct else f"{split}/{pair}": scans for split, pair, scans in found}


def _entries(part: Path) -> dict[str, Stored]:
    archive = part.with_suffix(".h5")
    if archive.is_file() and not part.is_dir():
        with reading(archive, "HDF5"), h5py.File(archive) as file:
            return {key: Stored(archive, key) for key in file}
    entries: dict[str, Stored] = {}
    for path in visible(part, "**/*"):
        if has_suffix(path, NIFTI_SUFFIXES):
            relative = path.relative_to(part).as_posix()
            name = relative[: relative.lower().rindex(".nii")]
            if entries.setdefault(name, Stored(path)).path != path:
                raise InputError(f"{part}: holds {name} both as .nii and as .nii.gz. Keep one.")
    return entries
