"""The overlay of a fit."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, Patch

from cganmotion.fitting.result import Fit
from cganmotion.surface import Surface
from data_tools.geometry import Volume
from data_tools.markups import Markups
from data_tools.reporting.figures import VIEWS, draw_scale_bar, label_view, panels, windowed_slice

_SHOWN = 4
_MR_TINT, _ULTRASOUND_TINT = (0.75, 0.45, 0.1), (0.25, 0.55, 0.9)  # They add up to white.
_FITTED, _OBSERVED, _TARGET = "yellow", "cyan", "red"


def overlay_figure(
    result: Fit, moved: Markups, radii_mm: np.ndarray, mr: Volume | None, sweep: Volume | None
) -> Figure:
    """Three planes through each of the first targets, in ultrasound space."""
    figure, grid = panels(min(len(moved.labels), _SHOWN), len(VIEWS), inches=3.2, fixed=True)
    fitted = Surface(result.move(result.motion.surface.vertices), result.motion.surface.faces)
    middle, side_mm = (
        fitted.bounds().mean(axis=0),
        float(np.ptp(fitted.bounds(), axis=0).max() + 30),
    )
    layers = {"MR, moved": (mr, _MR_TINT), "Ultrasound": (sweep, _ULTRASOUND_TINT)}
    images = {name: (image, tint) for name, (image, tint) in layers.items() if image}
    for row, label, target, radius in zip(grid, moved.labels, moved.points, radii_mm, strict=False):
        for axes, (view, (screen, _)) in zip(row, VIEWS.items(), strict=True):
            offset = screen @ (target - middle)
            centre = target - offset @ screen
            blend = np.zeros((1, 1, 3))
            for image, tint in images.values():
                pixels = windowed_slice(image, centre, view, side_mm)[..., None]
                blend = blend + pixels * (tint if len(images) > 1 else (1, 1, 1))
            axes.imshow(blend.clip(0, 1), extent=np.array([-1, 1, -1, 1]) * side_mm / 2)
            _draw_outlines(axes, result, fitted, centre, screen)
            axes.plot(*offset, "+", color=_TARGET, markersize=8)
            axes.add_patch(Circle(tuple(offset), radius, fill=False, color=_TARGET))
            label_view(axes, view, side_mm)
            draw_scale_bar(axes)
            axes.text(
                0.02,
                0.94,
                f"{label[:16]}\n{view}",
                color="white",
                va="center",
                fontsize=8,
                transform=axes.transAxes,
            )
    handles = [
        Line2D([], [], color=_FITTED, label="MR gland, moved"),
        Line2D([], [], color=_OBSERVED, label="Ultrasound gland"),
        Line2D([], [], color=_TARGET, marker="+", label="Target and 90% radius"),
        *(Patch(color=tint, label=name) for name, (_, tint) in images.items() if len(images) > 1),
    ]
    figure.legend(handles=handles, loc="lower center", ncols=5, fontsize=8, facecolor="0.7")
    return figure


def _draw_outlines(
    axes: Axes, result: Fit, fitted: Surface, centre: np.ndarray, screen: np.ndarray
) -> None:
    normal, boundary = np.cross(*screen), result.boundary
    for surface, colour in ((fitted, _FITTED), (boundary.surface, _OBSERVED)):
        if surface:
            cut = (surface.cut(centre, normal) - centre) @ screen.T
            axes.add_collection(LineCollection(list(cut), colors=colour, linewidths=1))
    if not boundary.surface:
        near = boundary.points[np.abs((boundary.points - centre) @ normal) < 1.5] - centre
        axes.plot(*(screen @ near.T), "D", color=_OBSERVED, markersize=3)
