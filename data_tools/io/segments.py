"""Which of a mask's values or named segments are the gland."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data_tools.errors import InputError

ALL = "all"
GLAND = "gland"
COLOUR_FLAG = 1 << 24  # Set in a label that is a packed RGB colour.
# More whole values than this, up to at least a percentage's, may be a soft edge.
MOST_LABELS, _LEAST_SOFT_PEAK = 16, 100
_WHITE = (255, 65535)
_NAMES = {
    GLAND: r"(whole|total)?(prostat[ea]|(prostate)?gland)(mask|contour|outline|mri?|(tr)?us)?|wg",
    "rectum": r"rectum",
    "bone": r"(pelvic|pubic)?bones?|pubis|pelvis",
}
_NOT_THE_GLAND = re.compile(r"(?i)rect|bladder|urethra|lesion|tumou?r|cancer|zone|vesicle|^[pt]z$")


def is_named(organ: str, name: str) -> bool:
    return bool(re.fullmatch(_NAMES[organ], re.sub(r"[\W_]", "", name.casefold())))


def choose(
    path: Path, segments: Sequence[Sequence[str]], labels: Sequence[str], organ: str = GLAND
) -> list[int]:
    """Indices into `segments`, each of which lists the name and the value that it goes by."""
    wanted = {str(label).strip().casefold() for label in labels}
    every = list(range(len(segments)))
    if not segments:
        raise InputError(f"{path}: the mask is empty.")
    if ALL in wanted:
        return every
    shown = [" = ".join(names) for names in segments]
    listed = ", ".join(shown[:30]) + (" and more" if len(shown) > 30 else "")
    if wanted:
        if chosen := [i for i in every if wanted & {name.casefold() for name in segments[i]}]:
            return chosen
        raise InputError(f"{path}: has none of --labels={','.join(labels)}. It has {listed}.")
    named = [i for i in every if is_named(organ, segments[i][0])]
    if len(named) == 1 or organ != GLAND:
        return named or every
    if len(segments) == 1 and not _NOT_THE_GLAND.search(segments[0][0]):
        return every
    raise InputError(
        f"{path}: has the labels {listed}. Say which make up the gland with --labels, "
        f"separated by commas, or pass --labels={ALL}."
    )


def select(
    path: Path, array: np.ndarray, labels: Sequence[str], organ: str = GLAND, indexed: bool = False
) -> np.ndarray:
    """The organ in a label image, or in a soft mask."""
    levels = None if indexed else soft_levels(array)
    if levels is None:
        values = np.unique(array[array > 0]).round().astype(int)
        values = np.unique(values[values > 0])
        # White on black names no label, so --labels cannot contradict it.
        white = len(values) == 1 and values[0] in _WHITE and not indexed
        chosen = choose(path, [[_name(one)] for one in values], () if white else labels, organ)
        whole = np.rint(array) if array.dtype.kind == "f" else array
        return np.logical_or.reduce([whole == value for value in values[chosen]])
    if array.min() < -0.3 * array.max():
        raise InputError(f"{path}: has large negative values, so it is no mask. Threshold it.")
    names = [[_name(int(level))] for level in levels]
    labelled = len(levels) > 1 or 1 < levels[0] < _LEAST_SOFT_PEAK
    if labelled and len(choose(path, names, labels, organ)) < len(levels):
        raise InputError(
            f"{path}: its labels have been blurred into each other, so one cannot be taken out. "
            "Resample or save it again with nearest-neighbour interpolation."
        )
    return _cut(array, max(levels[0], 1) / 2)


def label_values(array: np.ndarray) -> np.ndarray:
    """Whole labels, or a soft mask cut halfway up to its lowest plateau."""
    levels = soft_levels(array)
    return (np.rint(array) if levels is None else _cut(array, levels[0] / 2)).astype(np.int32)


def soft_levels(array: np.ndarray) -> list[float] | None:
    """The plateaus of a resampled mask or a probability map; None if it holds whole labels."""
    array = array.round(3) if array.dtype.kind == "f" else array
    values = np.unique(array[array > 0])
    fractional = bool((values % 1).any())
    if not fractional and (len(values) < 2 or values[-1] < _LEAST_SOFT_PEAK):
        return None
    peak = float(values[-1])
    if peak < 1.3:  # Cubic interpolation overshoots.
        return [min(peak, 1.0)]
    inner = array > 0
    for axis in np.flatnonzero(np.array(array.shape) > 2):
        inner &= (array == np.roll(array, 1, axis)) & (array == np.roll(array, -1, axis))
    # A label has an inside, and a value on a soft edge has none.
    flat, counts = np.unique(array[inner], return_counts=True)
    many = len(values) > MOST_LABELS and len(flat) < len(values) / 2
    if not (fractional or many or flat.tolist() == [peak]):
        return None
    flat = flat[(flat % 1 == 0) & (counts > 0.02 * counts.sum())].astype(float)
    if peak >= _LEAST_SOFT_PEAK:  # Its faint tail and its rounded top are flat too.
        return [
            *flat[(flat > 0.15 * peak) & (flat < 0.8 * peak)],
            max([*flat[flat > 0.8 * peak]] or [peak]),
        ]
    return flat.tolist() or [peak]


def _cut(array: np.ndarray, level: float) -> np.ndarray:
    """A shift by half a voxel leaves a whole layer on the level. Half of it is inside."""
    inside = array > 1.005 * level
    ties = ~inside & (array >= 0.995 * level)
    for axis in range(array.ndim):
        ahead, behind = np.roll(array, -1, axis), np.roll(array, 1, axis)
        inside |= ties & (ahead > behind)
        ties &= ahead == behind
    return inside


def _name(value: int) -> str:
    return f"#{value ^ COLOUR_FLAG:06x}" if value >= COLOUR_FLAG else str(value)
