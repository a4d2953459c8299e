"""Finds a patient's simulations and puts each on the field grid, in mm and RAS."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import sparse

from data_tools.errors import InputError, Problems
from data_tools.geometry import LPS_SIGNS, Grid
from data_tools.io.files import visible
from data_tools.motion import niftysim
from data_tools.motion.mesh import Mesh, interpolation
from data_tools.settings import Settings, setting
from data_tools.volumes import NIFTI_SUFFIXES, has_suffix, is_field, read_field

log = logging.getLogger(__name__)

_MM_PER_UNIT = {"m": 1000.0, "mm": 1.0}
_SIGNS = {"ras": np.ones(3), "lps": LPS_SIGNS}
_ANATOMY = ("mr", "gland", "rectum", "bone")


@dataclass(frozen=True, kw_only=True)
class SourceSettings(Settings):
    mesh_units: str | None = setting(None, "Units of meshes and results.", choices=("m", "mm"))
    mesh_frame: str | None = setting(None, "Axes of meshes and results.", choices=("ras", "lps"))
    vector_frame: str | None = setting(
        None, "Axes of the vectors in NIfTI fields without intent 1006.", choices=("ras", "lps")
    )
    skip_failed: bool = setting(False, "Leave out simulations that diverged or stopped early.")


class PatientSimulations:
    """Reads one result at a time, and locates the grid in a mesh only when the mesh changes."""

    def __init__(self, folder: Path, mr: Grid, grid: Grid, settings: SourceSettings) -> None:
        self.folder, self.mr, self.grid, self.settings = folder, mr, grid, settings
        self._model: niftysim.Model | None = None
        self._located: tuple[Mesh, sparse.csr_array] | None = None

    def fields(self, problems: Problems) -> Iterator[tuple[str, np.ndarray]]:
        """Yields each simulation's name and field, and adds the bad ones to `problems`."""
        files = [path for path in visible(self.folder, "**/*") if path.is_file()]
        exported = set()
        # Exported meshes go first: one stands for the `U.txt` of the same run.
        for path in sorted(files, key=lambda path: path.name.endswith("U.txt")):
            field = None
            with problems.gather():
                try:
                    if has_suffix(path, (".vtk", ".vtu")):
                        if (field := self._from_exported(path)) is not None:
                            exported.add((path.parent, path.stem))
                    elif path.name.endswith("U.txt") and not _was_exported(path, exported):
                        field = self._from_history(path)
                    elif has_suffix(path, NIFTI_SUFFIXES):
                        field = self._from_nifti(path)
                except niftysim.FailedSimulation as failure:
                    if not self.settings.skip_failed:
                        raise
                    log.warning("Skipped %s.", str(failure).partition(". Rerun")[0])
            if field is not None:
                yield path.relative_to(self.folder).as_posix(), field.astype(np.float32)

    def _from_history(self, path: Path) -> np.ndarray:
        prefix = _prefix(path)
        names = [f"{prefix}.xml", f"{prefix}_model.xml", f"model_{prefix}.xml", "model.xml"]
        places = [path.parent / name for name in names] + [self.folder / "model.xml"]
        model_path = next((place for place in places if place.is_file()), None)
        if model_path is None:
            raise InputError(f"{path.parent}: has no model.xml, and U.txt files hold no mesh.")
        if self._model is None or self._model.path != model_path:
            self._model = niftysim.read_model(model_path)
        displacements = niftysim.read_displacements(path, self._model)
        return self._on_grid(self._model.mesh, displacements, model_path)

    def _from_exported(self, path: Path) -> np.ndarray | None:
        result = niftysim.read_exported(path)
        return None if result is None else self._on_grid(*result, path)

    def _from_nifti(self, path: Path) -> np.ndarray | None:
        if path.name.lower().partition(".")[0] in _ANATOMY or not is_field(path):
            return None
        field = read_field(path, self.settings.vector_frame)
        if _overlap(field.grid.bounds(), self.grid.bounds()) < 0.5:
            raise InputError(f"{path}: the field misses the image. Is it of this patient?")
        return field.at(self.grid.points())

    def _on_grid(self, mesh: Mesh, displacements: np.ndarray, path: Path) -> np.ndarray:
        units, frame = self.settings.mesh_units, self.settings.mesh_frame
        if units is None or frame is None:
            raise InputError(
                "NiftySim files state neither units nor axes. "
                "Pass --mesh_units=m|mm and --mesh_frame=ras|lps."
            )
        to_ras_mm = _MM_PER_UNIT[units] * _SIGNS[frame]
        if self._located is None or not self._located[0].same_as(mesh):
            if not self._fits(mesh, units, frame):
                raise InputError(self._missed(mesh, units, frame, path))
            placed = Mesh(mesh.nodes * to_ras_mm, mesh.elements)
            matrix, inside = interpolation(placed, self.grid.points().reshape(-1, 3))
            if not inside.any():
                raise InputError(self._missed(mesh, units, frame, path))
            self._located = mesh, matrix
        return (self._located[1] @ (displacements * to_ras_mm)).reshape(*self.grid.shape, 3)

    def _fits(self, mesh: Mesh, units: str, frame: str) -> bool:
        box = np.sort(mesh.bounds() * _MM_PER_UNIT[units] * _SIGNS[frame], axis=0)
        relative_size = np.ptp(box, axis=0).max() / np.ptp(self.mr.bounds(), axis=0).max()
        return bool(0.02 < relative_size < 20 and _overlap(box, self.grid.bounds()) >= 0.5)

    def _missed(self, mesh: Mesh, units: str, frame: str, path: Path) -> str:
        size = np.ptp(mesh.nodes, axis=0).max() * _MM_PER_UNIT[units]
        centre = mesh.bounds().mean(0) * _MM_PER_UNIT[units] * _SIGNS[frame]
        advice = (
            "Check that the mesh was built on this MR, or give the gland's place in centre.txt."
        )
        for other_units in _MM_PER_UNIT:
            for other_frame in sorted(_SIGNS, key=lambda name: name == frame):
                other = (other_units, other_frame)
                if other != (units, frame) and self._fits(mesh, *other):
                    wrong = "units" if other_units != units else "axes"
                    advice = (
                        f"The {wrong} look wrong: it fits with --mesh_units={other_units} "
                        f"--mesh_frame={other_frame}."
                    )
        return (
            f"{path}: the mesh misses the image. It is {size:.4g} mm across and centred at "
            f"{centre.round(1)}; the grid is centred at {self.grid.centre.round(1)}. {advice}"
        )


def _prefix(history: Path) -> str:
    return history.name.removesuffix("U.txt").rstrip("_-.")


def _was_exported(history: Path, exported: set[tuple[Path, str]]) -> bool:
    prefix = _prefix(history)
    stems = [stem for folder, stem in exported if folder == history.parent]
    return prefix in stems if prefix else len(stems) == 1


def _overlap(one: np.ndarray, other: np.ndarray) -> float:
    """The share that two boxes (2, 3) have in common, of the most that they could."""
    common = np.minimum(one[1], other[1]) - np.maximum(one[0], other[0])
    most = np.minimum(one[1] - one[0], other[1] - other[0])
    return float(np.prod(np.maximum(common, 0) / np.maximum(most, 1e-12)))
