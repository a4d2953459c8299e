"""Which of a mask's values or named segments are the gland."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy

from data_tools.errors import InputError

log = logging.getLogger(__name__)

ALL = "all"
GLAND = "gland"
COLOUR_FLAG = 1 << 24  # Set in a label that is a packed RGB colour.
# More whole values than this, up to at least a percentage's, may be a soft edge.
MOST_LABELS, _LEAST_SOFT_PEAK = 16, 100
_FAINTEST_SHARE = 0.15  # Of the highest peak in a soft map.
_ALIKE = 0.9  # Peaks within this share of each other are cut at one level.
_WHITE = (255, 65535)
_NAMES = {
    GLAND: r"(whole|total)?(prostat[ea]|(prostate)?gland)(mask|contour|outline|mri?|(tr)?us)?|wg",
    "rectum": r"rectum",
    "bone": r"(pelvic|pubic)?bones?|pubis|pelvis",
    "other": (
        r"(left|right|[lr])?(of)?(prostat(e|ic))?"
        r"([ptc]z|cg|afm?s|svs?|nvbs?|(peripheral|transition(al)?|central)(zone|gland)?(ofthe)?"
        r"|(anterior)?fibromuscular(stroma)?|(urinary)?bladder|rectalwall|urethra|seminalvesicles?"
        r"|neurovascularbundles?|penilebulb|femur|femoralhead|body|external|background)"
        r"((of)?prostate)?(left|right|[lr])?"
    ),
}
_LESION = re.compile(r"(?i)lesion|tumou?r|cancer|target|focus|pi.?rads")
_NOT_THE_GLAND = re.compile(r"(?i)rect|bladder|urethra|lesion|tumou?r|cancer|zone|vesicle|^[pt]z$")


def is_named(organ: str, name: str) -> bool:
    return bool(re.fullmatch(_NAMES[organ], re.sub(r"[\W_]", "", name.casefold())))


def choose(
    path: Path,
    segments: Sequence[Sequence[str]],
    labels: Sequence[str],
    organ: str = GLAND,
    one_frame: bool = False,
) -> list[int]:
    """Indices into `segments`, each of which lists the name and the value that it goes by."""
    every = list(range(len(segments)))
    if not segments:
        raise InputError(f"{path}: the mask is empty.")
    # The names of the MR's zones say nothing of a mask that is the whole gland and no more.
    whole = len(segments) == 1 and (segments[0] == ["1"] or is_named(GLAND, segments[0][0]))
    if whole and not any(
        _key(one).isdecimal() or _key(one) in (ALL, _key(segments[0][0])) for one in labels
    ):
        if labels:
            log.info("%s: has one label, which is used whatever --labels names.", path)
        return every
    if labels:
        return _named(path, segments, labels, "--labels", one_frame)
    named = [i for i in every if is_named(organ, segments[i][0])]
    if len(named) == 1 or organ != GLAND:
        return named or every
    if len(segments) == 1 and not _NOT_THE_GLAND.search(segments[0][0]):
        return every
    raise InputError(
        f"{path}: has the labels {_listed(segments)}. Say which make up the gland with --labels, "
        f"separated by commas, or pass --labels={ALL}."
    )


def choose_targets(
    path: Path,
    segments: Sequence[Sequence[str]],
    labels: Sequence[str],
    gland_labels: Sequence[str],
    is_shape: Sequence[bool],
) -> list[int]:
    """Those that `labels` names, or else all but the shapes of the gland and other organs."""
    if labels:
        return _named(path, segments, labels, "--target_labels")
    gland = set(map(_key, gland_labels))
    left_out = [
        index
        for index, names in enumerate(segments)
        if is_shape[index]
        and not _LESION.search(names[0])
        and (gland & set(map(_key, names)) or any(is_named(one, names[0]) for one in _NAMES))
    ]
    listed = _listed([segments[index] for index in left_out])
    if left_out and len(left_out) == len(segments):
        raise InputError(
            f"{path}: has only {listed}, taken for the gland or other organs. Say which are "
            "targets with --target_labels."
        )
    if left_out:
        log.info("%s: %s are not taken for targets. --target_labels names others.", path, listed)
    return [index for index in range(len(segments)) if index not in left_out]


def _named(
    path: Path,
    segments: Sequence[Sequence[str]],
    labels: Sequence[str],
    flag: str,
    one_frame: bool = False,
) -> list[int]:
    wanted, keys = (
        {_key(label): str(label) for label in labels},
        [set(map(_key, s)) for s in segments],
    )
    chosen = [index for index, own in enumerate(keys) if ALL in wanted or own & set(wanted)]
    missing = [wanted[key] for key in wanted if key != ALL and not any(key in own for own in keys)]
    has = f"It has {_listed(segments)}."
    if not chosen:
        raise InputError(f"{path}: has none of {flag}={','.join(wanted.values())}. {has}")
    # A frame may miss a zone, and a mask of values may have the zones merged.
    harmless = len(chosen) == len(segments) and (one_frame or all(map(str.isdecimal, missing)))
    if missing and not harmless:
        raise InputError(f"{path}: has no label {' or '.join(missing)}, of those in {flag}. {has}")
    if missing and not one_frame:
        log.warning(
            "%s: has no label %s, of those in %s. %s", path, " or ".join(missing), flag, has
        )
    return chosen


def _key(label: object) -> str:
    return " ".join(str(label).split()).casefold()


def _listed(segments: Sequence[Sequence[str]]) -> str:
    shown = [" = ".join(names) for names in segments]
    return ", ".join(shown[:30]) + (" and more" if len(shown) > 30 else "")


def select(
    path: Path, array: np.ndarray, labels: Sequence[str], organ: str = GLAND, indexed: bool = False
) -> np.ndarray:
    """The organ in a label image, or in a soft mask."""
    levels = None if indexed else soft_levels(array)
    if levels is None:
        whole = array.round(3) if array.dtype.kind == "f" else array
        values = np.unique(whole[whole > 0])
        # White on black names no label, so --labels cannot contradict it.
        white = len(values) == 1 and values[0] in _WHITE and not indexed
        names = [[_name(one)] for one in values]
        chosen = choose(path, names, () if white else labels, organ, len(array) == 1)
        return np.logical_or.reduce([whole == value for value in values[chosen]])
    if array.min() < -0.3 * array.max():
        raise InputError(f"{path}: has large negative values, so it is no mask. Threshold it.")
    names = [[_name(level)] for level in levels]
    labelled = len(levels) > 1 or 1 < levels[0] < _LEAST_SOFT_PEAK
    if labelled and len(choose(path, names, labels, organ)) < len(levels):
        raise InputError(
            f"{path}: its labels have been blurred into each other, so one cannot be taken out. "
            "Resample or save it again with nearest-neighbour interpolation."
        )
    return _cut(array, max(levels[0], 1) / 2)


def lesions_of(array: np.ndarray, name: object) -> np.ndarray:
    """Labels as they are. In a soft map each lesion is 1, out to half of its own peak."""
    if (levels := soft_levels(array)) is None:
        return array.round(3)
    if len(levels) > 1:
        return _cut(array, levels[0] / 2).view(np.uint8)
    found, around = np.zeros(array.shape, bool), np.ones((3,) * array.ndim)
    peaks = (array == scipy.ndimage.maximum_filter(array, 3)) & (array > 0.02 * levels[0])
    faint = peaks & (array < _FAINTEST_SHARE * levels[0])
    rest = peaks & ~faint
    # From the highest down. A peak with no dip between it and a lesion is that lesion's shoulder.
    while rest.any():
        peak = min(float(array[rest].max()), levels[0])
        highest = rest & (array >= _ALIKE * peak)
        for share in (0.5, 0.75):  # Higher up, it may stand clear of a stronger neighbour.
            parts, _ = scipy.ndimage.label(_cut(array, share * peak), around)
            found |= np.isin(parts, np.setdiff1d(parts[highest], parts[found]))
            if found[highest].all():
                break
        rest &= ~highest & ~found
    if faint.any():
        log.info(
            "%s: left out peaks of up to %.2g, beside its highest of %.2g.",
            name,
            array[faint].max(),
            array.max(),
        )
    return found.view(np.uint8)


def soft_levels(array: np.ndarray) -> list[float] | None:
    """The plateaus of a resampled mask or a probability map; None if it holds whole labels."""
    array = array.round(3) if array.dtype.kind == "f" else array
    values = np.unique(array[array > 0])
    fractional = bool((values % 1).any())
    if not fractional and (len(values) < 2 or values[-1] < _LEAST_SOFT_PEAK):
        return None
    if len(values) <= MOST_LABELS and not _has_slopes(array, values):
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


def _has_slopes(array: np.ndarray, values: np.ndarray) -> bool:
    """Whether any of the values lies mostly between a lower and a higher one, as on a soft edge."""
    between = np.zeros(array.shape, bool)
    for axis in np.flatnonzero(np.array(array.shape) > 2):
        ahead, behind = np.roll(array, -1, axis), np.roll(array, 1, axis)
        between |= (np.minimum(ahead, behind) < array) & (array < np.maximum(ahead, behind))
    return any(between[array == value].mean() > 0.5 for value in values)


def _cut(array: np.ndarray, level: float) -> np.ndarray:
    """A shift by half a voxel leaves a whole layer on the level. Half of it is inside."""
    inside = array > 1.005 * level
    ties = ~inside & (array >= 0.995 * level)
    for axis in range(array.ndim):
        ahead, behind = np.roll(array, -1, axis), np.roll(array, 1, axis)
        inside |= ties & (ahead > behind)
        ties &= ahead == behind
    return inside


def _name(value: float) -> str:
    return f"#{int(value) ^ COLOUR_FLAG:06x}" if value >= COLOUR_FLAG else f"{value:.7g}"
