"""The paper's Figs. 4 and 5."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from data_tools.geometry import Volume
from data_tools.motion_records import MotionRecords
from data_tools.reporting.figures import draw_field, draw_outline, panels


def samples_figure(
    records: MotionRecords,
    rows: Mapping[str, tuple[np.ndarray, np.ndarray]],
    glands: Mapping[str, Volume] | None = None,
) -> Figure:
    """Fig. 4: for each patient, one simulated field and then generated ones, over the MR."""
    columns = 1 + max(len(samples) for _, samples in rows.values())
    figure, every = panels(len(rows), columns, inches=2.4)
    side_mm = records.grids.fov_mm
    top_mm = max(float(np.linalg.norm(real, axis=-1).max()) for real, _ in rows.values())
    for row, (patient, (real, samples)) in zip(every, rows.items(), strict=True):
        image, grid = records.image(patient), records.field_grid(patient)
        for axes, field in zip(row, [real, *samples], strict=False):
            draw_field(axes, image, Volume(field, grid), "axial", top_mm)
            if glands:
                draw_outline(axes, glands[patient], grid.centre, "axial", side_mm, "yellow")
        row[0].set_ylabel(patient)
    for column, axes in enumerate(every[0]):
        axes.set_title(f"Sample {column}" if column else "Simulated")
    figure.colorbar(every[0, 0].collections[0], ax=every, label="mm", shrink=0.7)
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
    """Fig. 5, left: `errors[measure][model]` has a value for each patient."""
    figure, (row,) = panels(1, len(errors), inches=4.5)
    for axes, (measure, models) in zip(row, errors.items(), strict=True):
        axes.boxplot(list(models.values()), tick_labels=list(models), showfliers=False)
        for place, values in enumerate(models.values(), 1):
            # A patient has the same offset in every box.
            offsets = 0.3 * ((np.arange(len(values)) + 0.5) / len(values) - 0.5)
            axes.scatter(place + offsets, values, s=9, alpha=0.6, color="tab:blue", zorder=3)
        axes.set(title=measure, ylabel="RMSE (mm)", ylim=(0, None))
        axes.tick_params("x", labelrotation=30)
        for label in axes.get_xticklabels():
            label.set_horizontalalignment("right")
    return figure
