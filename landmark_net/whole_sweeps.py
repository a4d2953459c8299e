"""Beyond the paper: a sweep shows one gland, so its frames can correct each other."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from data_tools.sweeps import Sweep
from data_tools.ultrasound.contours import (
    INCOMPLETE,
    MENDED,
    NO_GLAND,
    SMALLEST_SLICE_MM2,
    USABLE,
    is_clockwise,
)
from landmark_net.detections import GROSS_MM, LEAST_SHARE, Detection

_REACH_MM, _REACH_FRAMES = 5.0, 3  # Of a frame's neighbours: by height, or else by number.
_LEAST_FRAMES = 5
_OWN_SHARE = 0.45  # Of a sweep's highest peaks, which a frame of its gland reaches.
_BODY_SHARE = 0.4  # Slices with more of the largest one's area predict where the gland ends.
_TAPERED_SHARE = 0.9  # Only if some slice is smaller than this does the body show a taper.
_TIP_MM = 3.0  # How far a gland may reach beyond its taper.
_TIP_SHARE = 0.9  # Of the taper's length, at which a guessed tip closes.
_LONGEST_GUESS_MM = 12.0


@dataclass(frozen=True)
class _Taper:
    """Half of an ellipsoid, from the gland's largest slices to its apex or its base."""

    middle: float
    side: int
    length: float

    def along(self, heights: np.ndarray) -> np.ndarray:
        return self.side * (heights - self.middle)


def as_one_gland(
    frames: Sequence[tuple[Sweep, int]], detections: Sequence[Detection]
) -> list[Detection]:
    """`frames` are in the order of the sweep, and `detections` are what each gave alone."""
    detections = list(detections)
    shown = np.array([one.status in (*USABLE, INCOMPLETE) for one in detections])
    if len(frames) < _LEAST_FRAMES or not shown.any():
        return detections
    # Peaks are lower all through a poor scan, so its frames are judged against each other.
    strengths = np.minimum([np.median(one.strength) for one in detections], 1)
    evidence = strengths - max(_OWN_SHARE * np.sort(strengths)[-_LEAST_FRAMES], LEAST_SHARE)
    shown |= evidence > 0
    spacings = np.array([sweep.spacing for sweep, _ in frames])[:, None]
    points = spacings * [one.points for one in detections]
    heights = _heights(frames)
    # Only frames that cross the gland once have a first and a last that show it.
    within = np.full(len(frames), True) if heights is None else _strongest_run(evidence)
    votes = (shown & within)[:, None] & np.array([one.in_view for one in detections])
    for index in np.flatnonzero(within).tolist():
        near = _neighbours(index, heights, len(frames))
        candidates = np.where(votes[near, :, None], points[near], np.nan)
        detections[index] = _mended(detections[index], candidates, frames[index][0])
    if heights is not None:
        outlined = within & [one.has_outline for one in detections]
        areas = _areas(spacings * [one.points for one in detections])
        for taper in _tapers(heights[outlined], areas[outlined]):
            within &= taper.along(heights) <= taper.length + _TIP_MM
            tip = _closed_tip(taper, heights, detections, np.where(within & outlined, areas, 0))
            within[list(tip)] = True
            detections = [tip.get(index, one) for index, one in enumerate(detections)]
    return [
        one.refused(NO_GLAND) if not inside and one.status in (*USABLE, INCOMPLETE) else one
        for one, inside in zip(detections, within, strict=True)
    ]


def _heights(frames: Sequence[tuple[Sweep, int]]) -> np.ndarray | None:
    """Rising mm along the sweep; None unless its frames are placed, about parallel and in order."""
    corners = np.array(
        [sweep.to_mm(sweep.centre + [[0, 0], [1, 0], [0, 1]], frame) for sweep, frame in frames]
    )
    tracked = np.isfinite(corners).all(axis=(1, 2))
    if tracked.sum() < 2:
        return None
    corners = corners[tracked]
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    normal = normals[len(normals) // 2]
    heights = (corners[:, 0] - corners[0, 0]) @ normal
    heights *= np.sign(heights[-1])
    rising = np.maximum.accumulate(heights)
    if (normals @ normal).min() < 0.96 or (rising - heights).max() > 2 or rising[-1] < _REACH_MM:
        return None
    return np.interp(range(len(frames)), np.flatnonzero(tracked), rising)


def _strongest_run(evidence: np.ndarray) -> np.ndarray:
    """The successive frames whose evidence for a gland adds up to most."""
    totals = np.concatenate([[0], np.cumsum(evidence)])
    end = np.argmax(totals - np.minimum.accumulate(totals))
    numbers = np.arange(len(evidence))
    return (numbers >= totals[: end + 1].argmin()) & (numbers < end)


def _neighbours(index: int, heights: np.ndarray | None, count: int) -> slice:
    """The frame, with as many on one side as on the other."""
    reach = _REACH_FRAMES
    if heights is not None:
        reach = max(1, int((np.abs(heights - heights[index]) <= _REACH_MM).sum()) // 2)
    reach = min(reach, index, count - 1 - index)
    return slice(index - reach, index + reach + 1)


def _mended(detection: Detection, candidates: np.ndarray, sweep: Sweep) -> Detection:
    """Puts landmarks that stray or have no peak at their neighbours' median: a Hampel filter.

    `candidates` are (frames, 6, 2) in mm, with this frame in the middle and NaN where unseen.
    """
    middle, seen = len(candidates) // 2, np.isfinite(candidates[..., 0])
    both_sides = seen[:middle].any(axis=0) & seen[middle + 1 :].any(axis=0)
    if np.isnan(detection.points).any() or not both_sides.all():
        return detection
    # The median of a steady rise is its middle value, so a tapering gland is left alone.
    usual = np.nanmedian(candidates, axis=0)
    spread = np.nanmedian(np.linalg.norm(candidates - usual, axis=-1), axis=0)
    distances = np.linalg.norm(detection.points * sweep.spacing - usual, axis=-1)
    wrong = (distances > np.maximum(GROSS_MM, 3 * spread)) | (detection.strength < LEAST_SHARE)
    if detection.status in USABLE and not wrong.any():
        return detection
    points = np.where(wrong[:, None], usual / sweep.spacing, detection.points)
    cropped = ~detection.in_view & (detection.status == INCOMPLETE) & (distances < 4 * GROSS_MM)
    agreed = (spread < 2 * GROSS_MM) & (2 * seen.sum(axis=0) > middle)
    if cropped.any() or not agreed[wrong].all() or not (wrong | detection.in_view).all():
        return detection
    if not is_clockwise((points * sweep.spacing) @ sweep.to_screen.T):
        return detection
    return replace(detection, points=points, status=MENDED, confidence=~wrong * detection.peaks)


def _areas(points: np.ndarray) -> np.ndarray:
    """Of hexagons (frames, 6, 2)."""
    following = np.roll(points, -1, axis=1)
    crossed = points[..., 0] * following[..., 1] - points[..., 1] * following[..., 0]
    return np.abs(crossed.sum(axis=1)) / 2


def _tapers(heights: np.ndarray, areas: np.ndarray) -> list[_Taper]:
    """A detector is poorest at the tips, so the gland's body says where they lie."""
    if len(areas) < _LEAST_FRAMES:
        return []
    largest = np.percentile(areas, 95)
    middle, tapers = float(np.median(heights[areas >= 0.9 * largest])), []
    for side in (-1, 1):
        distances, flank = (side * (heights - middle))[::side], areas[::side] / largest
        distances, flank = distances[distances > 0], flank[distances > 0]
        body = np.logical_and.accumulate(flank > _BODY_SHARE)
        if body.any() and flank.min() < _TAPERED_SHARE:
            # An ellipsoid's slices shrink as 1 - (distance / length)^2.
            squares = distances[body] ** 2
            length = np.sqrt(squares @ squares / max(squares @ (1 - flank[body]), 1e-9))
            tapers.append(_Taper(middle, side, max(length, distances[body][-1])))
    return tapers


def _closed_tip(
    taper: _Taper, heights: np.ndarray, detections: Sequence[Detection], areas: np.ndarray
) -> dict[int, Detection]:
    """Where the detector loses the gland early, its last slice is shrunk towards the tip.

    `areas` are 0 for frames with no outline.
    """
    distances = taper.along(heights)
    last = int(np.where(areas > 0, distances, -np.inf).argmax())
    points, start, area = detections[last].points, distances[last], areas[last]
    end, tip = min(_TIP_SHARE * taper.length, start + _LONGEST_GUESS_MM), {}
    for index in np.flatnonzero((distances > start) & (distances < end))[:: taper.side].tolist():
        scale = np.sqrt((end**2 - distances[index] ** 2) / (end**2 - start**2))
        shrunk = points.mean(axis=0) + scale * (points - points.mean(axis=0))
        if detections[index].status != NO_GLAND or scale**2 * area < SMALLEST_SLICE_MM2:
            break
        tip[index] = replace(detections[index], points=shrunk, status=MENDED)
    return tip
