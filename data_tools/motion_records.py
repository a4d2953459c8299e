"""Motion records: one shard per patient, holding the MR once and then one field a simulation."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from data_tools.errors import InputError
from data_tools.geometry import Grid, Volume
from data_tools.glands import mended_mask
from data_tools.identity import KnownPatients, signature
from data_tools.io.records import Records, Shard
from data_tools.settings import Settings, setting
from data_tools.volumes import read_mask_in, require_volume


@dataclass(frozen=True, kw_only=True)
class MotionGrids(Settings):
    """The cube that image and field share."""

    title = "The grids"

    fov_mm: float = setting(120.0, "Side of the cube round the MR's centre.", within=(10, 500))
    image_mm: float = setting(2.0, "Spacing of the image.", within=(0.5, 20))
    field_mm: float = setting(5.0, "Spacing of the field.", within=(1, 20))

    def __post_init__(self) -> None:
        super().__post_init__()
        for spacing in (self.image_mm, self.field_mm):
            size = self.fov_mm / spacing
            if abs(size - round(size)) > 1e-6 or not 2 <= round(size) <= 256:
                raise InputError(
                    f"A cube of {self.fov_mm:g} mm must be a whole number, from 2 to 256, of "
                    f"{spacing:g} mm voxels. Change --fov_mm or the spacing."
                )

    @property
    def image_size(self) -> int:
        return round(self.fov_mm / self.image_mm)

    @property
    def field_size(self) -> int:
        return round(self.fov_mm / self.field_mm)

    def image_grid(self, centre: ArrayLike) -> Grid:
        return Grid.cube(centre, self.image_size, self.image_mm)

    def field_grid(self, centre: ArrayLike) -> Grid:
        return Grid.cube(centre, self.field_size, self.field_mm)

    def prepare(self, mr: Volume, centre: ArrayLike | None = None, name: object = "MR") -> Volume:
        """Section 4: the MR on the cube, with zero mean and unit variance."""
        grid = self.image_grid(mr.grid.centre if centre is None else centre)
        scanned = mr.grid.contains(grid.points())
        if not mr.grid.contains(grid.centre):
            raise InputError(f"{name}: the centre {grid.centre.round(1)} (RAS mm) lies outside it.")
        if scanned.mean() < 0.02:
            raise InputError(f"{name}: fills under 2% of the cube. Is its spacing in mm?")
        image = mr.resampled(grid).array.astype(float)
        if np.ptp(image[scanned]) <= 1e-6 * np.abs(image).max():
            raise InputError(f"{name}: is blank round its centre.")
        image = np.where(scanned, image - image[scanned].mean(), 0)
        return Volume((image / image.std()).astype(np.float32), grid)


def sign_group(field: np.ndarray) -> int:
    """Section 3: 4, 2 and 1 are added for a mean displacement to the right, front and head."""
    return int((field.mean(axis=(0, 1, 2), dtype=float) > 0) @ [4, 2, 1])


def write_patient(
    path: Path, name: str, image: Volume, fields: Iterable[tuple[str, np.ndarray]]
) -> dict[str, Any]:
    """Streams a patient into a shard, and returns its entry for the manifest."""
    simulations, groups, peaks = [], [], [0.0]

    def records() -> Iterator[dict[str, np.ndarray]]:
        yield {"image": image.array.astype("<f4"), "affine": image.grid.affine.astype("<f8")}
        for simulation, field in fields:
            simulations.append(simulation)
            groups.append(sign_group(field))
            peaks.append(float(np.abs(field).max()))
            yield {"field": field.astype("<f4")}

    shard = Shard.write(path, records())
    return {
        "name": name,
        "shard": asdict(shard),
        "centre": image.grid.centre.tolist(),
        "image_hash": hashlib.sha256(image.array.tobytes()).hexdigest(),
        "peak_mm": max(peaks),
        "simulations": simulations,
        "groups": groups,
    }


class MotionRecords(Records):
    kind = "motion"

    def _load(self, manifest: dict[str, Any]) -> None:
        self.grids = MotionGrids(**manifest["grids"])
        entries = {one["name"]: one for one in manifest["patients"]}
        self.centres = {name: np.array(one["centre"], float) for name, one in entries.items()}
        self.groups = {name: np.array(one["groups"], int) for name, one in entries.items()}
        self.peaks_mm = {name: float(one["peak_mm"]) for name, one in entries.items()}
        self.image_hashes = {name: str(one["image_hash"]) for name, one in entries.items()}
        self._signatures: dict[str, str] = {}

    def count(self, patient: str) -> int:
        return len(self.groups[patient])

    def simulations_in(self, patient: str, groups: Sequence[int]) -> list[int]:
        return np.flatnonzero(np.isin(self.groups[patient], groups)).tolist()

    def scale_mm(self, patients: Sequence[str]) -> float:
        """The largest component of any of their fields."""
        if not (peak := max(self.peaks_mm[patient] for patient in patients)):
            raise InputError(f"{self.folder}: every training field is zero.")
        return peak

    def image(self, patient: str) -> Volume:
        grid = self.grids.image_grid(self.centres[patient])
        array = self.shards[patient].read(self.folder, 0, "image", "<f4")
        return Volume(array.reshape(grid.shape), grid)

    def gland(self, patient: str, glands: Path, labels: Sequence[str] = ()) -> Volume:
        """Records hold no mask. This is the one in the patient's folder under `glands`."""
        path = require_volume(glands / patient, "gland")
        return mended_mask(read_mask_in(path, self.image(patient), labels, least=0.5), path)

    def seen(self, patients: Sequence[str]) -> KnownPatients:
        for patient in set(patients) - set(self._signatures):
            self._signatures[patient] = signature(self.image(patient).array)
        hashes, signatures = (
            [each[p] for p in patients] for each in (self.image_hashes, self._signatures)
        )
        return KnownPatients(tuple(patients), tuple(hashes), tuple(signatures))

    def is_among(self, patient: str, seen: KnownPatients) -> bool:
        """By name, or by a copy of the MR."""
        image = self.image(patient).array
        return seen.has_name(patient) or seen.has_image(self.image_hashes[patient], image)

    def field_grid(self, patient: str) -> Grid:
        return self.grids.field_grid(self.centres[patient])

    def fields(self, patient: str, simulations: Sequence[int] | None = None) -> np.ndarray:
        """(simulations, X, Y, Z, 3) in mm, on `field_grid(patient)`."""
        chosen = range(self.count(patient)) if simulations is None else simulations
        arrays = [self.shards[patient].read(self.folder, 1 + i, "field", "<f4") for i in chosen]
        return np.stack(arrays).reshape(-1, *[self.grids.field_size] * 3, 3)
