"""Targets and landmarks, as point lists or as the regions of a label image."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import ndimage

from data_tools.errors import InputError
from data_tools.geometry import Volume
from data_tools.io.dicom import dicom_files
from data_tools.io.files import has_suffix
from data_tools.io.image_files import VOLUME_SUFFIXES
from data_tools.io.segmentations import read_segments
from data_tools.io.segments import GLAND, is_named, label_values
from data_tools.markups import Markups, read_markups
from data_tools.volumes import read_channels

MOST_REGIONS = 200


@dataclass(frozen=True, eq=False)
class Region:
    label: str
    mask: Volume

    @property
    def centroid(self) -> np.ndarray:
        return self.mask.points_inside().mean(axis=0)


def read_targets(path: Path | str, split_parts: bool = True) -> tuple[Markups, list[Region]]:
    """The points and, from a label image or a segmentation, the regions whose centroids they are.

    A region is named by its segment, its value, or its channel in a stack. With `split_parts`,
    separate parts of one label are separate regions, since their joint centroid may lie in neither.
    """
    path = Path(path)
    if not has_suffix(path, VOLUME_SUFFIXES) and not dicom_files(path):
        return read_markups(path), []
    regions: list[Region] = []
    for label, mask in _labelled(path):
        parts, count = mask.array.astype(np.uint8), 1
        if split_parts:
            parts, count = ndimage.label(parts, np.ones((3, 3, 3)))
        if len(regions) + count > MOST_REGIONS:
            raise InputError(f"{path}: has over {MOST_REGIONS} regions. Is it a label image?")
        for part, box in enumerate(ndimage.find_objects(parts), 1):
            cropped = Volume(parts[box] == part, mask.grid.cropped(box))
            regions.append(Region(f"{label}.{part}" if count > 1 else label, cropped))
    if not regions:
        raise InputError(f"{path}: the label image is empty.")
    points = np.array([region.centroid for region in regions])
    return Markups([region.label for region in regions], points), regions


def _labelled(path: Path) -> Iterator[tuple[str, Volume]]:
    if (segments := read_segments(path)) is not None:
        targets = (one for one in segments if not is_named(GLAND, one.names[0]))
        yield from ((one.names[0], one.mask()) for one in targets)
        return
    channels = read_channels(path)
    for number, channel in enumerate(channels):
        values = label_values(channel.array)
        present = np.unique(values[values > 0])
        for value in present:
            label = str(value)
            if len(channels) > 1:
                label = f"{number}:{value}" if len(present) > 1 else str(number)
            yield label, Volume(values == value, channel.grid)
