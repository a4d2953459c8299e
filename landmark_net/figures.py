"""Overlays like the paper's Fig. 3."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from data_tools.reporting.figures import panels
from data_tools.ultrasound.contours import closed_spline
from landmark_net.networks import CLASSES


@dataclass(frozen=True)
class Overlay:
    title: str
    pixels: np.ndarray
    target: np.ndarray
    predicted: np.ndarray
    maps: np.ndarray


def overlay_figure(overlays: Sequence[Overlay], columns: int, title: str = "") -> Figure:
    """Targets in green; predictions as blue diamonds on their spline, over the contour map."""
    figure, grid = panels(-(-len(overlays) // columns), columns)
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, one in zip(grid.flat, overlays, strict=False):
        axes.imshow(one.pixels, "gray", vmin=0, vmax=255)
        if one.maps.shape[-1] > CLASSES:
            blue = np.broadcast_to([0.1, 0.4, 1.0], (*one.pixels.shape, 3))
            axes.imshow(np.dstack([blue, 0.5 * one.maps[..., CLASSES]]))
        outline = closed_spline(one.predicted)
        axes.fill(*outline.T, fill=False, edgecolor="deepskyblue", linewidth=0.8)
        axes.plot(*one.target.T, "o", color="lime", markersize=5)
        axes.plot(*one.predicted.T, "D", color="deepskyblue", markersize=3)
        edge = len(one.pixels) - 0.5
        axes.set(xlim=(-0.5, edge), ylim=(edge, -0.5))
        axes.set_title(one.title, fontsize=8)
    figure.suptitle(title, fontsize=9)
    return figure
