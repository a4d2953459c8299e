"""Overlays like the paper's Fig. 3."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from data_tools.reporting.figures import draw_scale_bar, panels
from data_tools.ultrasound.canvas import Canvas
from data_tools.ultrasound.contours import closed_spline
from data_tools.ultrasound.overlays import POINTS_COLOUR, TRUTH_COLOUR
from data_tools.ultrasound.records import Frame
from landmark_net.settings import CLASSES

_CONTOUR_COLOUR = (0.1, 0.4, 1.0)


@dataclass(frozen=True)
class Overlay:
    title: str
    pixels: np.ndarray
    frame: Frame
    predicted: np.ndarray
    maps: np.ndarray


def overlay_figure(
    overlays: Sequence[Overlay], columns: int, canvas: Canvas, title: str = ""
) -> Figure:
    """The truth in green; predictions as blue diamonds on their spline, over the contour map."""
    figure, grid = panels(-(-len(overlays) // columns), columns)
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, one in zip(grid.flat, overlays, strict=False):
        axes.imshow(one.pixels, "gray", vmin=0, vmax=255)
        if one.maps.shape[-1] > CLASSES:
            blue = np.broadcast_to(_CONTOUR_COLOUR, (*one.pixels.shape, 3))
            axes.imshow(np.dstack([blue, 0.5 * one.maps[..., CLASSES]]))
        points, outline = one.frame.points, one.frame.outline
        for label, curve, colour in (
            ("True outline", closed_spline(points) if outline is None else outline, TRUTH_COLOUR),
            ("Predicted spline", closed_spline(one.predicted), POINTS_COLOUR),
        ):
            axes.fill(*curve.T, fill=False, edgecolor=colour, linewidth=0.8, label=label)
        axes.plot(*points.T, "o", color=TRUTH_COLOUR, markersize=5, label="True landmarks")
        axes.plot(*one.predicted.T, "D", color=POINTS_COLOUR, markersize=3, label="Predicted")
        for number, point in enumerate(one.predicted, 1):
            axes.annotate(
                str(number), point, (4, 3), textcoords="offset points", color="white", fontsize=8
            )
        edge = len(one.pixels) - 0.5
        axes.set(xlim=(-0.5, edge), ylim=(edge, -0.5))
        axes.set_title(one.title, fontsize=8)
        draw_scale_bar(axes, canvas.spacing_mm)
    handles, labels = grid[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    figure.suptitle(title, fontsize=9)
    return figure
