"""One folder per patient in, motion records out."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from data_tools.errors import InputError, Problems
from data_tools.geometry import Volume
from data_tools.io.outputs import atomic_folder
from data_tools.io.provenance import is_synthetic
from data_tools.io.records import Shard, write_manifest
from data_tools.motion.patients import CENTRE_FILE, given_centre, patient_folders
from data_tools.motion.sources import PatientSimulations, SourceSettings
from data_tools.motion_records import MotionGrids, MotionRecords, write_patient
from data_tools.reporting.figures import field_figure, save_figure
from data_tools.volumes import (
    DERIVED,
    find_volume,
    read_mask_in,
    read_volume,
    require_volume,
    write_volume,
)


def convert_motion(
    source: Path | str, output: Path | str, grids: MotionGrids, settings: SourceSettings
) -> MotionRecords:
    source, output = Path(source), Path(output)
    folders = patient_folders(source, output)
    problems, patients = Problems(), []
    with atomic_folder(output, replaces="motion records") as partial:
        for index, folder in enumerate(folders):
            with problems.gather():
                shard = partial / f"patient-{index:05d}.tfrecord"
                patients.append(_convert_patient(folder, shard, grids, settings, problems))
        problems.raise_if_any("Nothing was written.")
        synthetic = any(is_synthetic(folder) for folder in folders)
        content = {"synthetic": synthetic, "grids": asdict(grids), "patients": patients}
        write_manifest(partial, MotionRecords.kind, content)
    return MotionRecords(output)


def _convert_patient(
    folder: Path, shard: Path, grids: MotionGrids, settings: SourceSettings, problems: Problems
) -> dict[str, Any]:
    path = require_volume(folder, "mr")
    mr = read_volume(path)
    image = grids.prepare(mr, given_centre(folder), path)
    grid = grids.field_grid(image.grid.centre)
    gland, patient_problems = None, Problems()
    if mask_path := find_volume(folder, "gland"):
        gland = read_mask_in(mask_path, mr, settings.labels)
        if (inside := grid.contains(points := gland.points_inside()).mean()) < 0.5:
            centre = " ".join(f"{value:.1f}" for value in points.mean(axis=0))
            raise InputError(
                f"{mask_path}: only {inside:.0%} of the gland lies in the cube. Put its centre, "
                f"{centre}, in {folder / CENTRE_FILE}, or raise --fov_mm."
            )
    fields = PatientSimulations(folder, mr.grid, grid, settings, gland).fields(patient_problems)
    entry = write_patient(shard, folder.name, image, fields)
    problems.messages += [
        message for message in patient_problems.messages if message not in problems.messages
    ]
    if entry["simulations"]:
        first = Shard(**entry["shard"]).read(shard.parent, 1, "field", "<f4")
        field = Volume(first.reshape(*grid.shape, 3), grid)
        previews = shard.parent / "preview"
        write_volume(previews / f"{folder.name}_ddf.nii.gz", field, DERIVED)
        title = f"{folder.name}, {entry['simulations'][0]}"
        save_figure(field_figure(image, field, title), previews / f"{folder.name}.png")
    elif not patient_problems.messages:
        raise InputError(f"{folder}: has no usable *U.txt, exported VTK mesh or NIfTI field.")
    return entry
