"""Writes a model's samples for one MR, a chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from tqdm import tqdm

from cganmotion.model import TrainedModel
from cganmotion.settings import SampleSettings
from data_tools.errors import InputError
from data_tools.geometry import Volume, warp
from data_tools.io.files import atomic_file, atomic_folder
from data_tools.io.synthetic import mark_synthetic
from data_tools.volumes import read_volume, write_volume


@dataclass
class _Moments:
    count: int = 0
    total: np.ndarray | float = 0.0
    squares: np.ndarray | float = 0.0

    def add(self, field: np.ndarray) -> None:
        self.count += 1
        self.total += field.astype(float)
        self.squares += np.square(field, dtype=float)

    def summary(self) -> dict[str, np.ndarray]:
        """The mean field, and the RMS distance of the samples from it."""
        mean = np.asarray(self.total / self.count)
        spread = np.sqrt(np.maximum(self.squares / self.count - mean**2, 0).sum(axis=-1))
        return {"mean": mean.astype(np.float32), "spread": spread.astype(np.float32)}


def write_samples(
    model: TrainedModel, path: Path | str, output: Path | str, settings: SampleSettings
) -> None:
    """`output` is a folder of NIfTI files, or one `.h5` file."""
    path, output = Path(path), Path(output)
    mr = read_volume(path)
    image = model.grids.prepare(mr, settings.centre_mm, path)
    grid, moments = model.grids.field_grid(image.grid.centre), _Moments()

    def fields() -> Iterator[np.ndarray]:
        chunks = model.chunks(image, settings.samples, settings.seed)
        each = (field for chunk in chunks for field in chunk)
        for field in tqdm(each, "Sampling", settings.samples, unit="field", disable=None):
            moments.add(field)
            yield field

    if output.suffix.lower() in (".h5", ".hdf5"):
        if settings.warped:
            raise InputError("--warped: writes NIfTI images, so --output must be a folder.")
        with atomic_file(output) as partial, h5py.File(partial, "w") as file:
            file.attrs.update(units="mm", frame="RAS", synthetic=model.run.synthetic)
            file["affine"] = grid.affine
            stored = file.create_dataset("displacement", (settings.samples, *grid.shape, 3), "f4")
            for index, field in enumerate(fields()):
                stored[index] = field
            if settings.summary:
                file.update(moments.summary())
        return
    digits = max(4, len(str(settings.samples - 1)))
    with atomic_folder(output, replaces="motion samples") as partial:
        for index, field in enumerate(fields()):
            write_volume(partial / f"sample_{index:0{digits}d}.nii.gz", Volume(field, grid))
            if settings.warped:
                moved = warp(mr, Volume(field, grid))
                write_volume(partial / f"warped_{index:0{digits}d}.nii.gz", moved)
        for name, array in moments.summary().items() if settings.summary else ():
            write_volume(partial / f"{name}.nii.gz", Volume(array, grid))
        if model.run.synthetic:
            mark_synthetic(partial)
