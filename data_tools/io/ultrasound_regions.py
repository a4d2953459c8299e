"""Where a DICOM frame shows tissue, and at what scale. Names are printed round it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from pydicom import Dataset

from data_tools.errors import InputError
from data_tools.io.frames import Frames

_FORMAT_2D, _CENTIMETRES = 1, 3
_SCALE_BARS = (13, 14)
# Scanners count a region's end in several ways. Past this, the image has been resized or cropped.
_MOST_OVERHANG_PIXELS = 4


def has_burnt_in_text(header: Dataset) -> bool:
    return str(header.get("BurnedInAnnotation") or "").strip().upper() not in ("", "NO", "N")


def blanked(path: Path, frames: Frames, header: Dataset, spacing_mm: np.ndarray | None) -> Frames:
    """With all but the tissue blanked, and with the tissue's spacing if it can be trusted."""
    listed = header.get("SequenceOfUltrasoundRegions", [])
    regions = [
        one
        for one in listed
        if one.RegionSpatialFormat == _FORMAT_2D and one.get("RegionDataType") not in _SCALE_BARS
    ]
    if not regions:
        if listed or has_burnt_in_text(header):
            raise InputError(
                f"{path}: does not say where its tissue is, so the text round it cannot be "
                "blanked. Export it without annotations."
            )
        return frames
    boxes = np.array([_box(region) for region in regions], float)
    spacings = [_spacing(region) for region in regions]
    stale = (boxes[:, 1] > np.add(frames.pixels.shape[1:], _MOST_OVERHANG_PIXELS)).any()
    if stale and spacing_mm is not None and spacings[0] is not None:
        # The top stays at least as low as stated, since a wrong spacing must not bare the banner.
        tops, boxes = boxes[:, 0, 0], boxes * (spacings[0] / spacing_mm)[::-1]
        boxes[:, 0, 0] = np.maximum(boxes[:, 0, 0], tops)
    boxes = np.minimum(boxes.round().astype(int), frames.pixels.shape[1:])
    tissue = np.zeros(frames.pixels.shape[1:], bool)
    planes, stated = [], []
    # A colour box lies over a picture of tissue, and is no plane of its own.
    for index in np.argsort(-np.diff(boxes, axis=1).prod(axis=(1, 2)), kind="stable"):
        (top, left), (bottom, right) = boxes[index].tolist()
        plane = slice(top, bottom), slice(left, right)
        if tissue[plane].size and tissue[plane].mean() < 0.5:
            planes.append(plane)
            stated.append(spacings[index])
        tissue[plane] = True
    if not planes:
        raise InputError(f"{path}: its tissue region lies outside the image, so text may remain.")
    np.copyto(frames.pixels, frames.pixels.min(), where=~tissue)
    order = np.argsort([rows.start + columns.start for rows, columns in planes])
    own = [frames.spacing if one is None else None if stale else one for one in stated]
    known = [one for one in own if one is not None]
    agree = len(known) == len(own) and np.allclose(known, known[0], rtol=1e-3)
    return replace(
        frames,
        spacing=own[0] if agree else None,
        planes=tuple(planes[index] for index in order),
        plane_spacings=tuple(own[index] for index in order),
    )


def _box(region: Dataset) -> list[list[int]]:
    """The first row and column, and those after the last."""
    return [
        [region.RegionLocationMinY0, region.RegionLocationMinX0],
        [region.RegionLocationMaxY1 + 1, region.RegionLocationMaxX1 + 1],
    ]


def _spacing(region: Dataset) -> np.ndarray | None:
    if {region.get(f"PhysicalUnits{axis}Direction") for axis in "XY"} != {_CENTIMETRES}:
        return None
    return 10 * np.abs([region.PhysicalDeltaX, region.PhysicalDeltaY])
