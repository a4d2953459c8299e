"""Writes a model's samples for one MR, a chunk at a time."""

import logging
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import h5py
import numpy as np
from tqdm import tqdm

from cganmotion.model import CHUNK, TrainedModel
from cganmotion.moments import Moments
from cganmotion.settings import SampleSettings
from data_tools.errors import InputError
from data_tools.geometry import Volume, warp
from data_tools.io.files import require_room
from data_tools.io.outputs import atomic_folder, check_apart, output_file
from data_tools.io.provenance import Provenance, mark_synthetic
from data_tools.volumes import read_volume, write_volume

log = logging.getLogger(__name__)

_KIND = "motion samples"
_OFF_CENTRE_MM = 15  # Few of the shipped model's phantoms lay farther out.


def write_samples(
    model: TrainedModel, path: Path | str, output: Path | str, settings: SampleSettings
) -> None:
    """`output` is a folder of NIfTI files, or one `.h5` file."""
    path, output = Path(path), Path(output)
    check_apart(output, path, model.run.folder)
    mr = read_volume(path)
    image = model.grids.prepare(mr, settings.centre_mm, path)
    if model.run.is_shipped and settings.centre_mm is None:
        log.warning(
            "Taking the gland to lie within %d mm of the MR's middle, %s in RAS mm. "
            "If it does not, give its place as --centre_mm.",
            _OFF_CENTRE_MM,
            ",".join(f"{value:.0f}" for value in image.grid.centre),
        )
    grid, moments = model.grids.field_grid(image.grid.centre), Moments()

    def chunks() -> Iterator[np.ndarray]:
        with tqdm(desc="Sampling", total=settings.samples, unit="field", disable=None) as bar:
            for chunk in model.chunks(image, settings.samples, settings.seed):
                if settings.summary:
                    moments.add(chunk)
                yield chunk
                bar.update(len(chunk))

    if output.suffix.lower() in (".h5", ".hdf5"):
        if settings.warped:
            raise InputError("--warped: writes NIfTI images, so --output must be a folder.")
        size = 12 * (settings.samples + 2) * model.grids.field_size**3
        with output_file(output, _KIND) as partial:
            require_room(partial.parent, size)
            with h5py.File(partial, "w") as file:
                file.attrs.update(units="mm", frame="RAS", synthetic=model.run.synthetic)
                file["affine"] = grid.affine
                stored = file.create_dataset(
                    "displacement", (settings.samples, *grid.shape, 3), "f4"
                )
                for index, chunk in enumerate(chunks()):
                    stored[index * CHUNK : index * CHUNK + len(chunk)] = chunk
                if settings.summary:
                    file.update(_summary(moments))
        return
    stamp = str(Provenance(sampled=True, synthetic=model.run.synthetic))
    digits = max(4, len(str(settings.samples - 1)))
    with atomic_folder(output, replaces=_KIND) as partial:
        for index, field in enumerate(chain.from_iterable(chunks())):
            write_volume(partial / f"sample_{index:0{digits}d}.nii.gz", Volume(field, grid), stamp)
            if settings.warped:
                warped = partial / f"warped_{index:0{digits}d}.nii.gz"
                write_volume(warped, warp(mr, Volume(field, grid)), stamp)
        for name, array in _summary(moments).items() if settings.summary else ():
            write_volume(partial / f"{name}.nii.gz", Volume(array, grid), stamp)
        if model.run.synthetic:
            mark_synthetic(partial)


def _summary(moments: Moments) -> dict[str, np.ndarray]:
    return {"mean": moments.mean.astype(np.float32), "spread": moments.spread.astype(np.float32)}
