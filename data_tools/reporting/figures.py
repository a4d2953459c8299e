"""Pictures of volumes and fields, drawn as radiologists view them."""

import io
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from data_tools.geometry import Volume
from data_tools.io.files import atomic_file

# The RAS directions of the screen's right and up, and what lies at its left and top edges.
VIEWS = {
    "axial": (np.array([[-1.0, 0, 0], [0, 1, 0]]), "RA"),
    "sagittal": (np.array([[0, -1.0, 0], [0, 0, 1]]), "AS"),
    "coronal": (np.array([[-1.0, 0, 0], [0, 0, 1]]), "RS"),
}
_PIXELS = 160


def panels(
    rows: int, columns: int, inches: float = 2.8, fixed: bool = False
) -> tuple[Figure, np.ndarray]:
    """`fixed` panels abut, with a line free above and below. They draw in half the time."""
    # A dollar sign in a patient's name is text, not mathematics.
    matplotlib.rcParams["text.parse_math"] = False
    height = inches * rows + (0.7 if fixed else 0.5)
    figure = Figure(figsize=(inches * columns, height), layout=None if fixed else "constrained")
    if fixed:
        figure.subplots_adjust(0, 0.35 / height, 1, 1 - 0.35 / height, 0.01, 0.01)
    return figure, np.asarray(figure.subplots(rows, columns, squeeze=False))


def plane(centre: np.ndarray, view: str, side_mm: float, count: int) -> np.ndarray:
    """(count, count, 3): the centres of a square of pixels, from the top left."""
    right, up = VIEWS[view][0]
    steps = ((np.arange(count) + 0.5) / count - 0.5) * side_mm
    return centre + steps[None, :, None] * right - steps[:, None, None] * up


def windowed_slice(image: Volume, centre: np.ndarray, view: str, side_mm: float) -> np.ndarray:
    """The plane's pixels, from 0 to 1."""
    pixels = image.at(plane(centre, view, side_mm, _PIXELS), outside=float(image.array.min()))
    low, high = np.percentile(pixels, [1, 99.5])
    return np.clip((pixels - low) / max(high - low, 1e-12), 0, 1)


def label_view(axes: Axes, view: str, side_mm: float) -> None:
    """Afterwards the axes are in mm from the plane's centre, along `VIEWS[view]`."""
    for letter, place in zip(VIEWS[view][1], ((0.02, 0.5), (0.5, 0.94)), strict=True):
        axes.text(*place, letter, color="white", transform=axes.transAxes)
    half = side_mm / 2
    axes.set(xticks=[], yticks=[], xlim=(-half, half), ylim=(-half, half))


def draw_slice(axes: Axes, image: Volume, centre: np.ndarray, view: str, side_mm: float) -> None:
    extent = np.array([-1, 1, -1, 1]) * side_mm / 2
    axes.imshow(windowed_slice(image, centre, view, side_mm), "gray", extent=extent)
    label_view(axes, view, side_mm)


def draw_scale_bar(axes: Axes, mm_per_unit: float = 1) -> None:
    length = 10 / mm_per_unit / np.ptp(axes.get_xlim())
    axes.plot([0.95 - length, 0.95], [0.04, 0.04], color="white", transform=axes.transAxes)
    axes.text(0.95, 0.06, "10 mm", color="white", ha="right", fontsize=8, transform=axes.transAxes)


def draw_outline(
    axes: Axes, mask: Volume, centre: np.ndarray, view: str, side_mm: float, colour: str
) -> None:
    """Where the plane of `draw_slice` cuts a mask."""
    values = mask.at(plane(centre, view, side_mm, _PIXELS), outside=0.0)
    if values.min() < 0.5 < values.max():
        extent = np.array([-1, 1, -1, 1]) * side_mm / 2
        axes.contour(values, [0.5], colors=colour, linewidths=1, origin="upper", extent=extent)


def draw_field(axes: Axes, image: Volume, field: Volume, view: str, top_mm: float) -> None:
    """Arrows at their true length, coloured by the length of the whole 3D vector."""
    centre, side = field.grid.centre, float(np.ptp(field.grid.bounds(), axis=0).max())
    draw_slice(axes, image, centre, view, side)
    points = plane(centre, view, side, min(field.grid.shape[0], 16)).reshape(-1, 3)
    vectors, screen = field.at(points), VIEWS[view][0]
    axes.quiver(
        *(screen @ (points - centre).T),
        *(screen @ vectors.T),
        np.linalg.norm(vectors, axis=1),
        angles="xy",
        scale_units="xy",
        scale=1,
        width=0.009,
        cmap="cool",  # Bright at both ends, and edged, so that it shows on dark and light tissue.
        edgecolor="black",
        linewidth=0.3,
        clim=(0, top_mm),
    )


def field_figure(image: Volume, field: Volume, title: str) -> Figure:
    figure, (row,) = panels(1, len(VIEWS))
    top_mm = float(np.linalg.norm(field.array, axis=-1).max())
    for axes, view in zip(row, VIEWS, strict=True):
        draw_field(axes, image, field, view, top_mm)
    figure.colorbar(row[0].collections[0], ax=row, label="mm", shrink=0.8)
    figure.suptitle(title)
    return figure


def save_figure(figure: Figure, *paths: Path, note: str = "") -> None:
    for path in paths:
        with atomic_file(path) as partial:
            figure.savefig(partial, dpi=100, metadata={"Title": note} if note else None)


def figure_pixels(figure: Figure) -> np.ndarray:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=80)
    return np.asarray(Image.open(buffer).convert("RGB"))
