"""Outlines drawn on frames in labelme and CVAT. Both measure from the first pixel's corner."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

import numpy as np
from defusedxml import ElementTree

from data_tools.errors import InputError, check_bytes, reading
from data_tools.geometry import fill
from data_tools.io.files import has_suffix, read_json
from data_tools.io.frames import by_number_in_name
from data_tools.io.labels import choose

DRAWING_SUFFIXES = (".json", ".xml")


@dataclass(frozen=True, eq=False)
class _Shape:
    label: str
    kind: str
    frame: int
    size: tuple[int, int]  # The rows and columns of the image that it was drawn on.
    numbers: np.ndarray  # A polygon's points, or a mask's left, top, width and run lengths.


def read_drawing(
    path: Path,
    image: Path,
    shape: tuple[int, ...],
    labels: Sequence[str],
    files: Sequence[Path] = (),
) -> np.ndarray:
    """The gland in `image`, whose frames have `shape`. One outline may be of any one frame.

    `files` are the frames' own, if `image` is a folder.
    """
    with reading(path, "labelme's JSON or CVAT's XML"):
        shapes = (
            _cvat(path, image, shape[0], files) if has_suffix(path, (".xml",)) else _labelme(path)
        )
        names = list(dict.fromkeys(one.label for one in shapes))
        chosen = {
            names[index]
            for index in choose(path, [[name] for name in names], labels, one_frame=shape[0] == 1)
        }
        masks = np.zeros((shape[0] if has_suffix(path, (".xml",)) else 1, *shape[1:]), bool)
        for one in (one for one in shapes if one.label in chosen):
            if one.size != shape[1:] or one.frame >= len(masks):
                raise InputError(
                    f"{path}: was drawn on an image of another size than {image.name}."
                )
            if not np.isfinite(one.numbers).all():
                raise InputError(f"{path}: a point of {one.label} is not a finite number.")
            if one.kind == "polygon":
                masks[one.frame] |= fill(one.numbers.reshape(-1, 2) - 0.5, one.size)
            elif one.kind == "brush":
                left, top, width, *runs = one.numbers.astype(int)
                if sum(runs) > masks[0].size:
                    raise ValueError("a mask is larger than its image")
                box = np.repeat(np.arange(len(runs)) % 2 > 0, runs).reshape(-1, width)
                masks[one.frame, top : top + len(box), left : left + width] |= box
            else:
                raise InputError(f"{path}: draws {one.label} as a {one.kind}. Use a polygon.")
    return masks


def _labelme(path: Path) -> list[_Shape]:
    content = read_json(path)
    if "shapes" not in content:
        raise InputError(f"{path}: has neither labelme's shapes nor Slicer's closed curves.")
    size = int(content["imageHeight"]), int(content["imageWidth"])
    return [
        _Shape(
            one["label"],
            one.get("shape_type") or "polygon",
            0,
            size,
            np.array(one["points"], float),
        )
        for one in content["shapes"]
    ]


def _cvat(path: Path, image: Path, frames: int, files: Sequence[Path]) -> list[_Shape]:
    check_bytes(path)
    root = ElementTree.parse(path).getroot()
    if tracks := root.findall("track"):  # CVAT for video.
        if root.find(".//original_size") is None:
            raise InputError(
                f"{path}: numbers the images of its task, but does not name them. "
                "Export the task as `CVAT for images`."
            )
        if len({track.get("task_id") for track in tracks}) > 1:
            raise InputError(f"{path}: annotates several videos. Export each task by itself.")
        if frames == 1:
            raise InputError(f"{path}: annotates a video, but {image.name} is one frame.")
        size = [int(root.findtext(f".//original_size/{side}", "")) for side in ("height", "width")]
        return [
            _cvat_shape(one, track.attrib["label"], int(one.attrib["frame"]), size)
            for track in tracks
            for one in track
            if one.get("outside") == "0"
        ]
    pictures = {PureWindowsPath(one.attrib["name"]): one for one in root.findall("image")}
    return [
        _cvat_shape(
            one,
            one.attrib["label"],
            frame,
            [int(pictures[name].attrib[side]) for side in ("height", "width")],
        )
        for frame, name in enumerate(_in_order(path, list(pictures), image, frames, files))
        for one in pictures[name]
        if one.tag != "tag"
    ]


def _in_order(
    path: Path, names: list[PureWindowsPath], image: Path, frames: int, files: Sequence[Path]
) -> list[PureWindowsPath]:
    """Each frame's name in the export. CVAT's own numbers put frame10 before frame2."""
    by_stem = defaultdict(list)
    for name in names:
        by_stem[name.stem].append(name)
    files = [image] if frames == 1 else files
    if frames > 1 and not any(file.stem in by_stem for file in files):
        # They were taken from a video or a volume, and numbered.
        if len(names) != frames:
            raise InputError(f"{path}: has {len(names)} images for the {frames} of {image.name}.")
        return list(map(PureWindowsPath, by_number_in_name(path, [Path(n.name) for n in names])))
    matched = []
    for file in files:
        found = by_stem[file.stem]
        if len(found) > 1:
            found = [one for one in found if file.resolve().parts[-len(one.parts) :] == one.parts]
        if len(found) != 1:
            raise InputError(f"{path}: has {len(found)} images named as {file} is, and needs one.")
        matched += found
    return matched


def _cvat_shape(element: Element, label: str, frame: int, size: list[int]) -> _Shape:
    is_brush = element.tag == "mask"
    names = ("left", "top", "width", "rle") if is_brush else ("points",)
    text = ",".join(element.get(name, "0") for name in names).replace(";", ",")
    kind = "brush" if is_brush else element.tag
    return _Shape(label, kind, frame, (size[0], size[1]), np.array(text.split(","), float))
