"""Named segments in space: Slicer's `.seg.nrrd` and closed curves, DICOM SEG and RTSTRUCT."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec

from data_tools.errors import InputError, check_shape, reading
from data_tools.geometry import LPS_SIGNS, Grid, Volume
from data_tools.io.dicom import dicom_files, read_header, reading_dicom
from data_tools.io.files import has_suffix, read_json
from data_tools.io.image_files import NRRD_SUFFIXES, header_text
from data_tools.markups import read_closed_curves
from data_tools.ultrasound.contours import closed_spline, fill

_TO_RAS = np.diag([*LPS_SIGNS, 1])
_PIXEL_MM = 0.5
_OFF_PLANE_MM = 0.1


@dataclass(frozen=True, eq=False)
class Segment:
    names: tuple[str, ...]  # Its name, then any number that it goes by.
    mask: Callable[[], Volume]
    outlines: list[np.ndarray] = field(default_factory=list)  # In RAS mm, if it was drawn so.


def read_segments(path: Path) -> list[Segment] | None:
    """None if the file is of another kind. A folder may hold one DICOM segmentation."""
    with reading(path, "a segmentation"):
        if has_suffix(path, NRRD_SUFFIXES):
            return _slicer(path) if re.search(rb"(?m)^Segment\d+_", header_text(path)) else None
        if has_suffix(path, (".json",)):
            curves = read_closed_curves(path) if "markups" in read_json(path) else []
            outlines = [closed_spline(points) for points in curves]
            return [_outlined(path, ("curve",), outlines)] if curves else None
        if len(files := dicom_files(path)) != 1:
            return None
    with reading_dicom(files[0]):
        reader = {"SEG": _dicom_seg, "RTSTRUCT": _rtstruct}.get(
            read_header(files[0]).get("Modality", "")
        )
        return reader(files[0]) if reader else None


def joined(path: Path, segments: list[Segment]) -> Segment:
    """Segments of one file, as one."""
    if segments[0].outlines:
        return _outlined(path, (), [outline for one in segments for outline in one.outlines])

    def mask() -> Volume:
        parts = [one.mask() for one in segments]
        return Volume(np.logical_or.reduce([part.array for part in parts]), parts[0].grid)

    return Segment((), mask)


def _slicer(path: Path) -> list[Segment]:
    import nrrd
    import slicerio

    header = nrrd.read_header(str(path))
    check_shape(path, header["sizes"])
    if "space" not in header or set(header.get("space units", ())) - {"mm"}:
        raise InputError(f"{path}: is not in an anatomical space in mm. Save it again from Slicer.")
    content = slicerio.read_segmentation(str(path))
    grid = Grid(content["voxels"].shape[-3:], _TO_RAS @ content["ijkToLPS"])

    def mask(index: int, segment: dict) -> Volume:
        # Before Slicer 4.11, each segment was a layer of its own.
        return Volume(slicerio.segment_mask(content, {"layer": index, **segment}), grid)

    listed = content["segments"]
    # Layers use the same values, so only in a single layer does one name a segment.
    numbered = content["voxels"].ndim == 3
    return [
        Segment(
            (one.get("name", ""), *([str(one.get("labelValue", 1))] if numbered else [])),
            partial(mask, index, one),
        )
        for index, one in enumerate(listed)
    ]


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
    ]


def _rtstruct(path: Path) -> list[Segment]:
    header = read_header(path)
    names = {one.ROINumber: str(one.ROIName) for one in header.StructureSetROISequence}
    segments = []
    for region in header.ROIContourSequence:
        outlines = [
            np.array(one.ContourData, float).reshape(-1, 3) * LPS_SIGNS
            for one in region.get("ContourSequence", [])
            if one.ContourGeometricType.startswith("CLOSED") and len(one.ContourData) >= 9
        ]
        number = region.ReferencedROINumber
        segments += [_outlined(path, (names[number], str(number)), outlines)] if outlines else []
    return segments


def _outlined(path: Path, names: tuple[str, ...], outlines: list[np.ndarray]) -> Segment:
    return Segment(names, partial(_filled, path, outlines), outlines)


def _filled(path: Path, outlines: list[np.ndarray]) -> Volume:
    """On a grid of its own, with a slice for each plane and an empty one at either end."""
    longest = max(outlines, key=lambda one: np.ptp(one, axis=0).sum())
    axes = np.linalg.svd(longest - longest.mean(axis=0), full_matrices=False)[2].T
    local = [one @ axes for one in outlines]
    heights = np.sort([one[:, 2].mean() for one in local])
    steps = np.diff(heights)[np.diff(heights) > _OFF_PLANE_MM]
    flat = all(np.ptp(one[:, 2]) < 2 * _OFF_PLANE_MM for one in local)
    if not flat or not len(steps) or np.ptp(steps) > 0.1 * steps.min():
        raise InputError(
            f"{path}: its outlines are not on evenly spaced parallel slices. Outline every slice."
        )
    spacing, points = np.array([_PIXEL_MM, _PIXEL_MM, steps.mean()]), np.concatenate(local)
    low = np.array([*points[:, :2].min(axis=0), heights[0]]) - spacing * [2, 2, 1]
    shape = (*np.ceil(np.ptp(points[:, :2], axis=0) / _PIXEL_MM + 5).astype(int), len(steps) + 3)
    check_shape(path, shape)
    mask = np.zeros(shape, bool)
    for one in local:
        indices = (one - low) / spacing
        mask[..., round(indices[:, 2].mean())] |= fill(indices[:, :2], shape[1::-1]).T
    return Volume(mask, Grid(shape, from_matvec(axes * spacing, axes @ low)))
