"""The paper's Figs. 4 and 5, and the overlay of a fit."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from cganmotion.surface import Surface
from data_tools.figures import VIEWS, draw_field, draw_slice, panels
from data_tools.geometry import Volume
from data_tools.markups import Markups
from data_tools.motion_records import MotionRecords


def samples_figure(
    records: MotionRecords, rows: Mapping[str, tuple[np.ndarray, np.ndarray]]
) -> Figure:
    """Fig. 4: for each patient, one simulated field and then generated ones, over the MR."""
    columns = 1 + max(len(samples) for _, samples in rows.values())
    figure, grid = panels(len(rows), columns, inches=2.4)
    top_mm = max(float(np.linalg.norm(real, axis=-1).max()) for real, _ in rows.values())
    for row, (patient, (real, samples)) in zip(grid, rows.items(), strict=True):
        image = records.image(patient)
        for axes, field in zip(row, [real, *samples], strict=False):
            draw_field(axes, image, Volume(field, records.field_grid(patient)), "axial", top_mm)
        row[0].set_ylabel(patient)
    for column, axes in enumerate(grid[0]):
        axes.set_title(f"Sample {column}" if column else "Simulated")
    figure.colorbar(grid[0, 0].collections[0], ax=grid, label="mm", shrink=0.7)
    return figure


def conditioner_figure(image: np.ndarray, features: np.ndarray) -> Figure:
    """Fig. 5, right: the middle axial slice of the MR, and of C(y)'s first channels."""
    volumes = [image, *np.moveaxis(features, -1, 0)[:16]]
    figure, (row,) = panels(1, len(volumes), inches=1.2)
    for index, (axes, volume) in enumerate(zip(row, volumes, strict=True)):
        axes.imshow(volume[::-1, ::-1, len(volume) // 2].T, "gray")
        axes.set(xticks=[], yticks=[], title=str(index or "MR"))
    return figure


def box_plots(errors: Mapping[str, Mapping[str, Sequence[float]]]) -> Figure:
    """Fig. 5, left: `errors[measure][model]` has a value a patient."""
    figure, (row,) = panels(1, len(errors), inches=4.5)
    for axes, (measure, models) in zip(row, errors.items(), strict=True):
        axes.boxplot(list(models.values()), tick_labels=list(models))
        axes.set(title=measure, ylabel="RMSE (mm)", ylim=(0, None))
        axes.tick_params("x", labelrotation=30)
        for label in axes.get_xticklabels():
            label.set_horizontalalignment("right")
    return figure


def fit_figure(
    mr: Volume,
    targets: Markups,
    sweep: Volume,
    moved: Markups,
    radii_mm: np.ndarray,
    surface: Surface,
    points: np.ndarray,
) -> Figure:
    """For the first targets: on the MR, then in ultrasound with the fitted surface and points."""
    figure, grid = panels(min(len(targets.labels), 4), 3, inches=3.2)
    middle = surface.vertices.mean(axis=0)
    for index, row in enumerate(grid):
        before, after = targets.points[index], moved.points[index]
        for axes, image, target, view in zip(
            row,
            (mr, sweep, sweep),
            (before, after, after),
            ("axial", "axial", "sagittal"),
            strict=True,
        ):
            screen = VIEWS[view][0]
            offset = screen @ (after - middle)
            centre = target - offset @ screen
            draw_slice(axes, image, centre, view, 80)
            axes.plot(*offset, "+", color="red", markersize=7)
            axes.set_title(
                f"{targets.labels[index]}: {'MR' if image is mr else 'ultrasound'}, {view}"
            )
            if image is not mr:
                axes.add_patch(Circle(tuple(offset), radii_mm[index], fill=False, color="red"))
                normal = np.cross(*screen)
                cut = (surface.cut(centre, normal) - centre) @ screen.T
                axes.add_collection(LineCollection(list(cut), colors="yellow", linewidths=1))
                near = points[np.abs((points - centre) @ normal) < 1.5] - centre
                axes.plot(*(screen @ near.T), "D", color="deepskyblue", markersize=3)
    return figure
