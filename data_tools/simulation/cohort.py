"""Simulates every patient in a folder, in parallel, and picks up where it left off."""

import hashlib
import json
import shutil
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from tqdm import tqdm

from data_tools.errors import InputError, Problems
from data_tools.geometry import Volume
from data_tools.glands import mended_mask
from data_tools.io.files import atomic_file, read_json, visible, write_json
from data_tools.io.outputs import exclusive
from data_tools.io.provenance import is_synthetic, mark_synthetic
from data_tools.motion.patients import CENTRE_FILE, patient_folders
from data_tools.reporting.tables import write_csv
from data_tools.simulation.loads import simulate
from data_tools.simulation.model_files import read_parameters, write_displacements, write_model
from data_tools.simulation.pelvis import Pelvis, build_pelvis
from data_tools.simulation.settings import SimulationSettings
from data_tools.volumes import (
    find_volume,
    read_mask,
    read_mask_in,
    read_volume,
    require_volume,
    write_volume,
)

_LEDGER = "simulation.json"


def simulate_cohort(
    source: Path | str,
    output: Path | str,
    simulations: int,
    settings: SimulationSettings,
    jobs: int = -1,
    labels: Sequence[str] = (),
) -> int:
    """Returns the number of draws that were rejected."""
    source, output = Path(source), Path(output)
    problems, pelvises, digests = Problems(), {}, {}
    for folder in tqdm(patient_folders(source, output), "Meshing", unit="patient"):
        with problems.gather():
            pelvises[folder], digests[folder.name] = _mesh_patient(folder, settings.nodes, labels)
    problems.raise_if_any("Nothing was written.")
    ledger = _continued_ledger(output, settings, digests)
    with exclusive(output, partial="*/.partial-*"):
        write_json(output / _LEDGER, ledger)
        for folder in pelvises:
            _copy_anatomy(folder, output / folder.name, labels)
        missing = [
            delayed(_simulate_one)(pelvis, settings, output / folder.name, index)
            for folder, pelvis in pelvises.items()
            for index in range(simulations)
            if not (output / folder.name / f"sim{index:03d}_U.txt").exists()
        ]
        total = len(pelvises) * simulations
        running = Parallel(jobs, return_as="generator_unordered")(missing)
        for _ in tqdm(running, "Simulating", total, initial=total - len(missing), mininterval=1):
            pass
        return sum(_summarise(output / folder.name) for folder in pelvises)


def _mesh_patient(folder: Path, nodes: int, labels: Sequence[str]) -> tuple[Pelvis, str]:
    mr = read_volume(require_volume(folder, "mr"))
    path = require_volume(folder, "gland")
    mask = read_mask_in(path, mr, labels)
    gland = mended_mask(mask, path)
    others = {organ: find_volume(folder, organ) for organ in ("rectum", "bone")}
    masks = [
        read_mask_in(one, mr, (), organ, 0.05) if one else None for organ, one in others.items()
    ]
    try:
        pelvis = build_pelvis(gland, nodes, *masks)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    parts = (mr.array, mr.grid.affine, pelvis.mesh.nodes.round(3), pelvis.in_gland, pelvis.fixed)
    return pelvis, hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()


def _continued_ledger(output: Path, settings: SimulationSettings, digests: dict[str, str]) -> dict:
    """Patients and simulations may be added to a folder, but not made another way."""
    ledger = {"settings": json.loads(json.dumps(asdict(settings))), "patients": digests}
    if not (output / _LEDGER).exists():
        if output.exists() and visible(output):
            raise InputError(f"{output}: already holds other files. Choose a new --output.")
        return ledger
    before = read_json(output / _LEDGER)
    changed = [f"--{k}" for k, v in ledger["settings"].items() if before["settings"].get(k) != v]
    changed += [
        name for name in digests if before["patients"].get(name, digests[name]) != digests[name]
    ]
    if changed:
        raise InputError(
            f"{output}: was simulated with another {', '.join(changed)}. Choose a new --output."
        )
    return {**ledger, "patients": before["patients"] | digests}


def _copy_anatomy(source: Path, folder: Path, labels: Sequence[str]) -> None:
    if not (folder / "gland.nii.gz").exists():
        write_volume(folder / "mr.nii.gz", read_volume(require_volume(source, "mr")))
        gland = mended_mask(read_mask(require_volume(source, "gland"), labels))
        write_volume(folder / "gland.nii.gz", Volume(gland.array.astype(np.uint8), gland.grid))
    if (source / CENTRE_FILE).exists():
        _copy_once(source / CENTRE_FILE, folder / CENTRE_FILE)
    if is_synthetic(source):
        mark_synthetic(folder)


def _copy_once(source: Path, copy: Path) -> None:
    if not copy.exists():
        with atomic_file(copy) as partial:
            shutil.copyfile(source, partial)
    elif copy.read_bytes() != source.read_bytes():
        raise InputError(f"{copy}: differs from {source}, of which it was a copy. Remove it.")


def _simulate_one(pelvis: Pelvis, settings: SimulationSettings, folder: Path, index: int) -> None:
    rng = np.random.default_rng([settings.seed, zlib.crc32(folder.name.encode()), index])
    try:
        result = simulate(pelvis, settings, rng)
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    write_model(folder / f"sim{index:03d}.xml", result.problem, result.parameters)
    write_displacements(folder / f"sim{index:03d}_U.txt", result.displacements)


def _summarise(folder: Path) -> int:
    names = [path.name.removesuffix("_U.txt") for path in visible(folder, "sim*_U.txt")]
    rows = [{"simulation": name, **read_parameters(folder / f"{name}.xml")} for name in names]
    table = folder / "parameters.csv"
    with atomic_file(table) as partial:
        write_csv(partial, rows)
        if table.exists() and not partial.read_bytes().startswith(table.read_bytes()):
            raise InputError(f"{table}: was changed after it was written. Move it, and run again.")
    _copy_once(folder / "sim000.xml", folder / "model.xml")
    return sum(row["redraws"] for row in rows)
