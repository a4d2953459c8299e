"""Beyond the paper: a sweep shows one gland, so its frames can correct each other."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from data_tools.sweeps import Sweep
from data_tools.ultrasound.contours import (
    FOUND,
    INCOMPLETE,
    MENDED,
    NO_GLAND,
    USABLE,
    is_clockwise,
)
from landmark_net.detections import LEAST_MEDIAN_SHARE, LEAST_SHARE, Detection

_REACH_MM, _REACH_FRAMES = 5.0, 3  # Of a frame's neighbours: by height, or else by number.
_GROSS_MM = 3.0
_LEAST_FRAMES = 5
_BODY_SHARE = 0.4  # Slices with more of the largest one's area predict where the gland ends.
_TIP_MM = 3.0  # How far a gland may reach beyond that.


def as_one_gland(
    frames: Sequence[tuple[Sweep, int]], detections: Sequence[Detection]
) -> list[Detection]:
    """`frames` are in the order of the sweep, and `detections` are what each gave alone."""
    detections, heights = list(detections), _heights(frames)
    shown = np.array([one.status in (FOUND, INCOMPLETE) for one in detections])
    if len(frames) < _LEAST_FRAMES or not shown.any():
        return detections
    spacings = np.array([sweep.spacing for sweep, _ in frames])[:, None]
    points = spacings * [one.points for one in detections]
    # Only frames that cross the gland once have a first and a last that show it.
    within = np.full(len(frames), True) if heights is None else _strongest_run(detections)
    votes = (shown & within)[:, None] & np.array([one.in_view for one in detections])
    for index in np.flatnonzero(within).tolist():
        near = _neighbours(index, heights, len(frames))
        candidates = np.where(votes[near, :, None], points[near], np.nan)
        detections[index] = _mended(detections[index], candidates, frames[index][0])
    if heights is not None:
        usable = within & [one.status in USABLE for one in detections]
        areas = _areas(spacings * [one.points for one in detections])
        low, high = _ends(heights[usable], areas[usable])
        within &= (heights >= low) & (heights <= high)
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


def _strongest_run(detections: Sequence[Detection]) -> np.ndarray:
    """The successive frames whose evidence for a gland adds up to most."""
    evidence = [min(np.median(one.strength), 1) - LEAST_MEDIAN_SHARE for one in detections]
    totals = np.concatenate([[0], np.cumsum(evidence)])
    end = np.argmax(totals - np.minimum.accumulate(totals))
    numbers = np.arange(len(detections))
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
    wrong = (distances > np.maximum(_GROSS_MM, 3 * spread)) | (detection.strength < LEAST_SHARE)
    if detection.status == FOUND and not wrong.any():
        return detection
    points = np.where(wrong[:, None], usual / sweep.spacing, detection.points)
    cropped = ~detection.in_view & (detection.status == INCOMPLETE) & (distances < 4 * _GROSS_MM)
    agreed = (spread < 2 * _GROSS_MM) & (2 * seen.sum(axis=0) > middle)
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


def _ends(heights: np.ndarray, areas: np.ndarray) -> tuple[float, float]:
    """Where the taper of the gland's body runs out, on either side of its largest slices.

    A detector is poorest at the tips, where muscle or the bladder's neck can pass for gland.
    """
    if len(areas) < _LEAST_FRAMES:
        return -np.inf, np.inf
    largest = np.percentile(areas, 95)
    middle = np.median(heights[areas >= 0.9 * largest])
    ends = []
    for side in (-1, 1):
        distances, flank = (side * (heights - middle))[::side], areas[::side] / largest
        distances, flank = distances[distances > 0], flank[distances > 0]
        body = np.logical_and.accumulate(flank > _BODY_SHARE)
        length = np.inf
        # An ellipsoid's slices shrink as 1 - (distance / length)^2.
        if body.any() and not body.all():
            squares = distances[body] ** 2
            length = np.sqrt(squares @ squares / max(squares @ (1 - flank[body]), 1e-9))
            length = max(length, distances[~body][0])
        ends.append(middle + side * (length + _TIP_MM))
    return ends[0], ends[1]
