"""Named segments in space: Slicer's `.seg.nrrd` and closed curves, DICOM SEG and RTSTRUCT."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec

from data_tools.errors import InputError, check_shape, reading
from data_tools.geometry import LPS_SIGNS, Grid, Volume
from data_tools.io.dicom import dicom_files, read_header, reading_dicom
from data_tools.io.files import has_suffix, read_json
from data_tools.io.image_files import NRRD_SUFFIXES, header_text
from data_tools.io.labels import GLAND, choose
from data_tools.io.outlines import Structure, filled
from data_tools.io.point_lists import read_curves

log = logging.getLogger(__name__)

_SPACES = {"left-posterior-superior": LPS_SIGNS, "right-anterior-superior": np.ones(3)}
_TO_RAS = np.diag([*LPS_SIGNS, 1])


@dataclass(frozen=True, eq=False)
class Segment:
    names: tuple[str, ...]  # Its name, then any number that it goes by.
    mask: Callable[[], Volume] | None = None
    structures: Sequence[Structure] = ()  # The outlines of the mask, if it was drawn so.
    points: Sequence[np.ndarray] = ()  # In RAS mm.

    @classmethod
    def of_point(cls, name: str, point: np.ndarray) -> "Segment":
        return cls((name,), points=[point])

    @classmethod
    def of_value(cls, name: str, labels: Volume, value: float) -> "Segment":
        return cls((name,), lambda: Volume(labels.array == value, labels.grid))


def read_segments(path: Path) -> list[Segment] | None:
    """None if the file is of another kind. A folder may hold one DICOM segmentation."""
    with reading(path, "a segmentation"):
        if has_suffix(path, NRRD_SUFFIXES):
            return _slicer(path) if re.search(rb"(?m)^Segment\d+_", header_text(path)) else None
        if has_suffix(path, (".json",)):
            return _curves(path)
        if len(files := dicom_files(path)) != 1:
            return None
    with reading_dicom(files[0]):
        reader = {"SEG": _dicom_seg, "RTSTRUCT": _rtstruct}.get(
            read_header(files[0]).get("Modality", "")
        )
        return reader(files[0]) if reader else None


def read_organ(
    path: Path, labels: Sequence[str], organ: str = GLAND
) -> tuple[Callable[[], Volume], Sequence[Structure]] | None:
    """The mask and any outlines of the segments that make it up; None for another kind of file."""
    if (segments := read_segments(path)) is None:
        return None
    shapes = [one for one in segments if one.mask]
    chosen = [shapes[i] for i in choose(path, [one.names for one in shapes], labels, organ)]
    if structures := [structure for one in chosen for structure in one.structures]:
        return partial(filled, path, structures), structures

    def mask() -> Volume:
        parts = [one.mask() for one in chosen if one.mask]
        return Volume(np.logical_or.reduce([part.array for part in parts]), parts[0].grid)

    return mask, ()


def _curves(path: Path) -> list[Segment] | None:
    curves, others = read_curves(path) if "markups" in read_json(path) else ([], [])
    if not curves:
        return None
    structures = [[outline] for outline in curves]
    outlined = Segment(("curve",), partial(filled, path, structures), structures)
    return [outlined, *(Segment.of_point(*one) for one in others)]


def _slicer(path: Path) -> list[Segment]:
    import nrrd

    header = nrrd.read_header(str(path))
    check_shape(path, header["sizes"])
    signs = _SPACES.get(header.get("space", ""))
    if signs is None or set(header.get("space units", ())) - {"mm"}:
        raise InputError(f"{path}: is not in an anatomical space in mm. Save it again from Slicer.")
    layers = nrrd.read(str(path))[0].reshape(-1, *header["sizes"][-3:])
    placing = from_matvec(header["space directions"][-3:].T, header.get("space origin", 0))
    grid = Grid(layers.shape[1:], np.diag([*signs, 1]) @ placing)
    numbers = sorted({int(m[1]) for key in header if (m := re.match(r"Segment(\d+)_", key))})

    def segment(number: int) -> Segment:
        value = int(header.get(f"Segment{number}_LabelValue", 1))
        # Before Slicer 4.11, each segment was a layer of its own.
        layer = layers[int(header.get(f"Segment{number}_Layer", number)) if len(layers) > 1 else 0]
        # Layers use the same values, so only in a single layer does one name a segment.
        names = header.get(f"Segment{number}_Name", ""), *[str(value)] * (len(layers) == 1)
        return Segment(names, lambda: Volume(layer == value, grid))

    return list(map(segment, numbers))


def _dicom_seg(path: Path) -> list[Segment]:
    import highdicom

    header = read_header(path)
    check_shape(path, (int(header.NumberOfFrames), header.Rows, header.Columns))
    segmentation = highdicom.seg.segread(path)

    def mask(number: int) -> Volume:
        with reading_dicom(path):
            volume = segmentation.get_volume(segment_numbers=[number])
            array = volume.array[..., 0] > 0.5
            return Volume(array, Grid(array.shape, _TO_RAS @ volume.affine))

    return [
        Segment((segmentation.get_segment_description(n).segment_label, str(n)), partial(mask, n))
        for n in segmentation.segment_numbers
        if n  # In a label map, segment 0 is the background.
    ]


def _rtstruct(path: Path) -> list[Segment]:
    header = read_header(path)
    contours = {
        one.ReferencedROINumber: one.get("ContourSequence", []) for one in header.ROIContourSequence
    }
    segments = []
    for region in header.StructureSetROISequence:
        name, outlines, points, others = str(region.ROIName), {}, [], 0
        for one in contours.get(region.ROINumber, []):
            corners = np.array(one.ContourData, float).reshape(-1, 3) * LPS_SIGNS
            if one.ContourGeometricType == "POINT":
                points += list(corners)
            elif one.ContourGeometricType.startswith("CLOSED") and len(corners) > 2:
                outlines[corners.tobytes()] = corners  # A repeat would make a hole of itself.
            else:
                others += 1
        if others:
            log.warning("%s: left out %d contours of %s that enclose nothing.", path, others, name)
        structures = [list(outlines.values())] if outlines else []
        mask = partial(filled, path, structures) if outlines else None
        segments.append(Segment((name, str(region.ROINumber)), mask, structures, points))
    return segments
