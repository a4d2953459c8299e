"""DICOM images, MR and ultrasound alike. Only pixels and geometry leave this module."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from nibabel.affines import from_matvec
from pydicom import Dataset, uid
from pydicom.misc import is_dicom
from pydicom.pixels import apply_color_lut, iter_pixels

from data_tools.errors import InputError, check_shape
from data_tools.geometry import LPS_SIGNS
from data_tools.io.files import has_suffix, report_left_out, visible
from data_tools.io.frames import Frames, by_number, by_number_in_name, grey, stacked
from data_tools.io.ultrasound_regions import blanked, has_burnt_in_text

_NOT_SCANS = ("SEG", "RTDOSE", "RTSTRUCT")
# The columns, rows and frames of an Eigen Artemis volume in RAS, as SlicerHeart places them.
_ARTEMIS_AXES = np.array([[0, -1, 0], [0, 0, 1], [-1, 0, 0]])
_ARTEMIS_GROUP, _ARTEMIS_SIDE = 0x1129, 0x16


def is_dicom_file(path: Path) -> bool:
    is_file = path.is_file() and path.name != "DICOMDIR"
    return is_file and (has_suffix(path, (".dcm",)) or is_dicom(path))


def dicom_files(path: Path) -> list[Path]:
    return list(filter(is_dicom_file, visible(path) if path.is_dir() else [path]))


@contextmanager
def reading_dicom(path: Path) -> Iterator[None]:
    """pydicom quotes header values in its warnings and errors, so neither is passed on."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path}: cannot be read as DICOM; it may be truncated, lack a required value, or use "
            f"a codec that is not installed ({type(error).__name__})."
        ) from None


def read_header(path: Path) -> Dataset:
    with reading_dicom(path):
        return pydicom.dcmread(path, stop_before_pixels=True)


def is_placed_series(folder: Path) -> bool:
    """Whether the folder's DICOM images are single slices of one series, each in its own place."""
    with reading_dicom(folder):
        headers = _scans(folder).values()
        places = {str(one.get("ImagePositionPatient")) for one in headers if _count(one) == 1}
        series = {one.get("SeriesInstanceUID") for one in headers}
        return len(series) == 1 and len(places - {"None"}) == len(headers)


def read_dicom(path: Path, spacing_mm: np.ndarray | None = None) -> Frames:
    """A file, or a folder of one series. `spacing_mm` says how an image has been resized."""
    with reading_dicom(path):
        if not (headers := _scans(path)):
            raise InputError(f"{path}: is not a DICOM image of a scan, and holds none.")
        others = [file for file in dicom_files(path) if file not in headers]
        report_left_out(path, others, "copies, localizers, screenshots or not images")
        frames = stacked(
            path, _ordered(path, headers), lambda file: _read(file, headers[file], spacing_mm)
        )
    poses = frames.poses
    if poses is None or len(poses) == 1:
        return frames
    if not np.ptp(poses, axis=0).any():  # One position for every frame is a placeholder.
        return replace(frames, poses=None)
    order = np.argsort(_heights(poses), kind="stable")
    if (np.diff(order) > 0).all() or (np.diff(order) < 0).all():
        return frames
    files = tuple(frames.files[index] for index in order if frames.files)
    return replace(frames, pixels=frames.pixels[order], poses=poses[order], files=files)


def _scans(path: Path) -> dict[Path, Dataset]:
    """Without the reports, outlines, localizers and screenshots that archives put beside them."""
    headers = {file: read_header(file) for file in dicom_files(path)}
    images = {
        f: h for f, h in headers.items() if "Rows" in h and h.get("Modality") not in _NOT_SCANS
    }
    scans = {
        file: header
        for file, header in images.items()
        if "LOCALIZER" not in header.get("ImageType", ())
        and not str(header.get("SOPClassUID")).startswith(uid.SecondaryCaptureImageStorage)
    }
    return _without_copies(scans or images)


def _without_copies(headers: dict[Path, Dataset]) -> dict[Path, Dataset]:
    """A copy has the place in its series, and the pixels, of an earlier file."""
    by_place: dict[str, list[Path]] = {}
    for file in sorted(headers, key=lambda one: len(one.name)):  # `IM7 (1)` is a copy of `IM7`.
        header = headers[file]
        place = [header.get(name) for name in ("ImagePositionPatient", "InstanceNumber")]
        place = (
            place if any(one not in (None, "") for one in place) else header.get("SOPInstanceUID")
        )
        others = by_place.setdefault(f"{header.get('SeriesInstanceUID')} {place}", [])
        if not any(
            pydicom.dcmread(one).PixelData == pydicom.dcmread(file).PixelData for one in others[:1]
        ):
            others.append(file)
    kept = {file for files in by_place.values() for file in files}
    return {file: header for file, header in headers.items() if file in kept}


def _ordered(folder: Path, headers: dict[Path, Dataset]) -> list[Path]:
    files, poses = list(headers), [_poses(header)[0] for header in headers.values()]
    if len(files) == 1:
        return files
    firsts = np.array([one[0] for one in poses if one is not None])
    if len(firsts) and len({one.get("SeriesInstanceUID") for one in headers.values()}) > 1:
        raise InputError(f"{folder}: holds several DICOM series. Keep one in each folder.")
    if len(firsts) == len(files) and np.ptp(firsts, axis=0).any():
        return [files[index] for index in np.argsort(_heights(firsts), kind="stable")]
    numbers = [header.get("InstanceNumber") for header in headers.values()]
    if len(set(numbers) - {None, ""}) == len(files):
        return by_number(folder, files, np.array(numbers, float).tolist(), "InstanceNumber")
    return by_number_in_name(folder, files)


def _heights(poses: np.ndarray) -> np.ndarray:
    """Along the frames' normal, if they share one; otherwise their order as it is."""
    if not np.allclose(poses[:, :3, 2], poses[0, :3, 2], atol=1e-3):
        return np.arange(len(poses))
    return poses[:, :3, 3] @ poses[0, :3, 2]


def _count(header: Dataset) -> int:
    return int(header.get("NumberOfFrames") or 1)


def _value(header: Dataset, frame: int, group: str, name: str) -> Any:
    """From an enhanced image's functional groups, or else from the header itself."""
    groups = [*header.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]]
    groups += header.get("SharedFunctionalGroupsSequence", [])
    items = [one[f"{group}Sequence"][0] for one in groups if one.get(f"{group}Sequence")]
    return next(
        (one.get(name) for one in [*items, header] if one.get(name) not in (None, "")), None
    )


def _spacing(header: Dataset, frame: int = 0) -> np.ndarray | None:
    row_then_column = _value(header, frame, "PixelMeasures", "PixelSpacing")
    return np.array(row_then_column, float)[::-1] if row_then_column else None


def _poses(header: Dataset) -> tuple[np.ndarray | None, bool]:
    """And whether they are in the patient. A volume's own axes are the scanner's."""
    for space, group, signs in (("Patient", "", LPS_SIGNS), ("Volume", "Volume", np.ones(3))):
        poses = []
        for frame in range(_count(header)):
            position = _value(header, frame, f"PlanePosition{group}", f"ImagePosition{space}")
            cosines = _value(header, frame, f"PlaneOrientation{group}", f"ImageOrientation{space}")
            if not position or not cosines or (spacing := _spacing(header, frame)) is None:
                break
            x, y = np.array(cosines, float).reshape(2, 3)
            axes = np.column_stack([x * spacing[0], y * spacing[1], np.cross(x, y)])
            poses.append(from_matvec(signs[:, None] * axes, signs * np.array(position, float)))
        else:
            return np.array(poses), space == "Patient"
    return None, True


def _read(path: Path, header: Dataset, spacing_mm: np.ndarray | None) -> Frames:
    with reading_dicom(path):
        pixels = _pixels(path, header)
        maker = f"{header.get('Manufacturer')} {header.get('ManufacturerModelName')}".lower()
        if "eigen" in maker and "artemis" in maker and len(pixels) > 1:
            frames = _artemis(path, pixels, header, spacing_mm)
            return (
                blanked(path, frames, header, spacing_mm) if has_burnt_in_text(header) else frames
            )
        return blanked(path, Frames(pixels, _spacing(header), *_poses(header)), header, spacing_mm)


def _pixels(path: Path, header: Dataset) -> np.ndarray:
    shape, colours = (_count(header), header.Rows, header.Columns), header.PhotometricInterpretation
    check_shape(path, shape)
    # A deflated file cannot be read a frame at a time.
    source = pydicom.dcmread(path) if header.file_meta.TransferSyntaxUID.is_deflated else path
    pixels, each = np.empty(shape, bool), iter_pixels(source)
    for index in range(len(pixels)):
        frame = apply_color_lut(next(each), header) if colours == "PALETTE COLOR" else next(each)
        frame = grey(frame.reshape(*shape[1:], -1))
        slope, intercept = (
            _value(header, index, "PixelValueTransformation", f"Rescale{name}")
            for name in ("Slope", "Intercept")
        )
        if slope not in (None, 1) or intercept:
            frame = frame * np.float32(slope or 1) + np.float32(intercept or 0)
        if not np.can_cast(frame.dtype, pixels.dtype):
            pixels = pixels.astype(frame.dtype) if index else np.empty(shape, frame.dtype)
        pixels[index] = frame
    return pixels.max() - pixels if colours == "MONOCHROME1" else pixels


def _artemis(path: Path, pixels: np.ndarray, header: Dataset, given: np.ndarray | None) -> Frames:
    """Its aspect ratio is the side of a voxel in micrometres, and a private value that in mm."""
    sides = [float(one) / 1000 for one in header.get("PixelAspectRatio") or [] if one != 1][:1]
    for creator in set(header.private_creators(_ARTEMIS_GROUP)) & {"Eigen, Inc", "Eigen Artemis"}:
        if _ARTEMIS_SIDE in (block := header.private_block(_ARTEMIS_GROUP, creator)):
            value = block[_ARTEMIS_SIDE].value  # Bytes, where the file does not give its type.
            sides.append(float(value.strip(b"\0") if isinstance(value, bytes) else value))
    if not sides and given is None:
        raise InputError(f"{path}: states no voxel size. Give it as spacing_mm.")
    mm, (frames, rows, columns) = [*sides, *([] if given is None else given)][0], pixels.shape
    if not np.allclose(sides, mm, rtol=0.01):
        raise InputError(f"{path}: states voxels of both {mm:g} and {sides[-1]:g} mm. Correct one.")
    origin = mm / 2 * np.array([columns, -frames, rows])
    return Frames.of_volume(pixels.T, from_matvec(mm * _ARTEMIS_AXES, origin))
