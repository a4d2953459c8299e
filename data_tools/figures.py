"""Pictures of volumes and fields, drawn as radiologists view them."""

import io
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from data_tools.files import atomic_file
from data_tools.geometry import Volume

# The RAS directions of the screen's right and up, and what lies at its left and top edges.
VIEWS = {
    "axial": (np.array([[-1.0, 0, 0], [0, 1, 0]]), "RA"),
    "sagittal": (np.array([[0, -1.0, 0], [0, 0, 1]]), "AS"),
    "coronal": (np.array([[-1.0, 0, 0], [0, 0, 1]]), "RS"),
}


def panels(rows: int, columns: int, inches: float = 2.8) -> tuple[Figure, np.ndarray]:
    # A dollar sign in a patient's name is text, not mathematics.
    matplotlib.rcParams["text.parse_math"] = False
    figure = Figure(figsize=(inches * columns, inches * rows + 0.5), layout="constrained")
    return figure, np.asarray(figure.subplots(rows, columns, squeeze=False))


def plane(centre: np.ndarray, view: str, side_mm: float, count: int) -> np.ndarray:
    """(count, count, 3): the centres of a square of pixels, from the top left."""
    right, up = VIEWS[view][0]
    steps = ((np.arange(count) + 0.5) / count - 0.5) * side_mm
    return centre + steps[None, :, None] * right - steps[:, None, None] * up


def draw_slice(axes: Axes, image: Volume, centre: np.ndarray, view: str, side_mm: float) -> None:
    """Afterwards the axes are in mm from `centre`, along `VIEWS[view]`."""
    pixels = image.at(plane(centre, view, side_mm, 160), outside=float(image.array.min()))
    low, high = np.percentile(pixels, [1, 99.5])
    half = side_mm / 2
    axes.imshow(pixels, "gray", vmin=low, vmax=high, extent=(-half, half, -half, half))
    for letter, place in zip(VIEWS[view][1], ((0.02, 0.5), (0.5, 0.94)), strict=True):
        axes.text(*place, letter, color="white", transform=axes.transAxes)
    axes.set(xticks=[], yticks=[], xlim=(-half, half), ylim=(-half, half))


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
        width=0.007,
        cmap="plasma",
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


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_file(path) as partial:
        figure.savefig(partial, dpi=100)


def figure_pixels(figure: Figure) -> np.ndarray:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=80)
    return np.asarray(Image.open(buffer).convert("RGB"))
