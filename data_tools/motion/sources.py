"""Decides which of a patient's files are simulations, and puts each on the grid in RAS mm."""

import functools
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import sparse

from data_tools.errors import InputError, Problems, check_shape, reading
from data_tools.geometry import LPS_SIGNS, Grid, Volume
from data_tools.io.files import has_suffix, report_left_out, visible
from data_tools.io.image_files import NIFTI_SUFFIXES, VOLUME_SUFFIXES, open_nifti
from data_tools.io.outputs import users_files
from data_tools.io.provenance import Provenance
from data_tools.motion import niftysim, plausibility
from data_tools.motion.mesh import Mesh, interpolation
from data_tools.settings import Settings, labels_setting, setting
from data_tools.volumes import DERIVED, read_field

log = logging.getLogger(__name__)

_MM_PER_UNIT = {"m": 1000.0, "mm": 1.0}
_SIGNS = {"ras": np.ones(3), "lps": LPS_SIGNS}
_COMPANIONS = ("mr", "gland", "rectum", "bone", "centre", "parameters", "readme", "synthetic")
_HISTORY = "U.txt"
# Two forms of one run differ by interpolation alone: by this share of their RMS, at most.
_SAME_RUN = 0.1


@dataclass(frozen=True, kw_only=True)
class SourceSettings(Settings):
    title = "Reading simulations"

    mesh_units: str | None = setting(None, "Units of meshes and results.", choices=("m", "mm"))
    mesh_frame: str | None = setting(None, "Axes of meshes and results.", choices=("ras", "lps"))
    vector_frame: str | None = setting(
        None, "Axes of the vectors in NIfTI fields without intent 1006.", choices=("ras", "lps")
    )
    vector_units: str | None = setting(
        None, "Units of NIfTI fields that have no intent.", choices=("mm", "voxels")
    )
    skip_failed: bool = setting(False, "Leave out simulations that diverged or stopped early.")
    labels: tuple[str, ...] = labels_setting()


class _LeftOut(Exception):
    """A sound file that is no simulation. The message says why."""


class PatientSimulations:
    """Reads one result at a time, and locates the grid in a mesh only when the mesh changes."""

    def __init__(
        self,
        folder: Path,
        mr: Grid,
        grid: Grid,
        settings: SourceSettings,
        gland: Volume | None = None,
    ) -> None:
        self.folder, self.mr, self.grid, self.settings = folder, mr, grid, settings
        self._gland = gland.points_inside() if gland else None
        self._model: niftysim.Model | None = None
        self._located: tuple[Mesh, sparse.csr_array] | None = None
        self._read_exported = functools.lru_cache(2)(niftysim.read_exported)

    def fields(self, problems: Problems) -> Iterator[tuple[str, np.ndarray]]:
        """Yields each simulation's name and field, adds errors to `problems`, and logs the rest."""
        counted: dict[str, dict[Path, np.ndarray]] = {}
        files = users_files(self.folder)
        others = {path for path in visible(self.folder, "**/*") if path.is_file()} - set(files)
        left_out = {"written by a command of this package": sorted(others)} if others else {}
        for path in sorted(files, key=_precedence):
            if path.relative_to(self.folder).parts[0].lower().partition(".")[0] in _COMPANIONS:
                continue
            field = None
            with problems.gather():
                try:
                    field = self._new_field(path, counted)
                except _LeftOut as reason:
                    left_out.setdefault(str(reason), []).append(path)
            if field is not None:
                counted.setdefault(_form(path), {})[path] = field
                yield path.relative_to(self.folder).as_posix(), field
        forms = ", ".join(f"{len(fields):,} {form}" for form, fields in counted.items())
        total = sum(map(len, counted.values()))
        log.info(
            "%s: counted %s simulations (%s).", self.folder.name, f"{total:,}", forms or "none"
        )
        for why, paths in left_out.items():
            report_left_out(self.folder, paths, why)

    def _new_field(
        self, path: Path, counted: dict[str, dict[Path, np.ndarray]]
    ) -> np.ndarray | None:
        try:
            if (field := self._read(path)) is None:
                return None
        except InputError as error:
            exports = [one for form in (".vtk", ".vtu") for one in counted.get(form, ())]
            if _form(path) == _HISTORY and _was_exported(path, exports):
                raise _LeftOut("unusable, and its run's exported mesh is counted") from None
            if isinstance(error, niftysim.FailedSimulation) and self.settings.skip_failed:
                cause = str(error).removeprefix(f"{path}: ").partition(". Rerun")[0]
                raise _LeftOut(f"skipped, since {cause}") from None
            raise
        plausibility.check_field(path, field, float(self.grid.spacing[0]))
        for form, fields in counted.items():
            near = _SAME_RUN * np.linalg.norm(field)
            if form != _form(path) and any(
                np.linalg.norm(field - f) < near for f in fields.values()
            ):
                raise _LeftOut(f"the same run as a {form} file that is counted")
        return field.astype(np.float32)

    def _read(self, path: Path) -> np.ndarray | None:
        """None for a model or a mesh, which simulations are read with."""
        if has_suffix(path, (".vtk", ".vtu")):
            return self._from_exported(path)
        if _form(path) == _HISTORY:
            return self._from_history(path)
        if has_suffix(path, NIFTI_SUFFIXES):
            return self._from_nifti(path)
        if has_suffix(path, (".xml", ".msh")):
            return None
        if has_suffix(path, VOLUME_SUFFIXES):
            raise _LeftOut("fields are read from NIfTI alone")
        raise _LeftOut("not a *U.txt, a VTK mesh or a NIfTI field")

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

    def _from_exported(self, path: Path) -> np.ndarray:
        if (result := self._read_exported(path)) is None:
            raise _LeftOut("a mesh with no displacements")
        # -export-submeshes writes PREFIX0.vtk, PREFIX1.vtk and so on, which do not overlap.
        if numbered := re.fullmatch(r"(.*?)(0|[1-9]\d*)", path.stem):
            other = path.with_stem(numbered[1] + ("1" if numbered[2] == "0" else "0"))
            sibling = self._read_exported(other) if other.is_file() else None
            if sibling and not sibling[0].same_as(mesh := result[0]):
                centres = mesh.nodes[mesh.elements[:: 1 + len(mesh.elements) // 500]].mean(axis=1)
                if interpolation(sibling[0], centres)[1].mean() < 0.2:
                    raise _LeftOut("one part of a model; -export-mesh writes the whole")
        return self._on_grid(*result, path)

    def _from_nifti(self, path: Path) -> np.ndarray:
        with reading(path, "NIfTI"):
            reason = _why_no_field(path)
        if reason:
            raise _LeftOut(reason)
        field = read_field(path, self.settings.vector_frame, self.settings.vector_units)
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
            self._check_against_gland(placed, displacements, path)
            self._located = mesh, matrix
        return (self._located[1] @ (displacements * to_ras_mm)).reshape(*self.grid.shape, 3)

    def _check_against_gland(self, mesh: Mesh, displacements: np.ndarray, path: Path) -> None:
        if self._gland is None:
            return
        if plausibility.fits_better_turned(mesh, displacements, self._gland):
            other = "lps" if self.settings.mesh_frame == "ras" else "ras"
            raise InputError(
                f"{path}: the mesh does not lie round the gland's mask with its probe behind. "
                f"The axes look wrong: it does with --mesh_frame={other}."
            )
        if (share := plausibility.meshed_share(mesh, self._gland)) < plausibility.LEAST_MESHED:
            raise InputError(f"{path}: holds only {share:.0%} of the gland. Is it this patient's?")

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


def _form(path: Path) -> str:
    if path.name.endswith(_HISTORY):
        return _HISTORY
    return ".nii.gz" if has_suffix(path, (".nii.gz",)) else path.suffix.lower()


def _precedence(path: Path) -> int:
    """Of two forms of one run, the first is kept: the mesh's own values before resampled ones."""
    return 0 if has_suffix(path, (".vtk", ".vtu")) else 1 if _form(path) == _HISTORY else 2


def _why_no_field(path: Path) -> str | None:
    image = open_nifti(path)
    if image.header["descrip"].item() == DERIVED.encode() or Provenance.of(path).sampled:
        return "written by a command of this package"
    if len(image.shape) < 4 or image.shape[-1] != 3:
        return "an image, not a field"
    if image.header["intent_code"]:
        return None
    # A diffusion scan at three b-values has the shape of a field.
    check_shape(path, image.shape)
    values, b_values = (
        np.asarray(image.dataobj),
        path.with_name(path.name.partition(".")[0] + ".bval"),
    )
    if b_values.exists() or (values.min() >= 0 and values.max() > 4 * plausibility.MOST_MM):
        return "a series of images, not a field"
    return None


def _prefix(history: Path) -> str:
    return history.name.removesuffix("U.txt").rstrip("_-.")


def _was_exported(history: Path, exports: list[Path]) -> bool:
    prefix = _prefix(history)
    stems = [one.stem for one in exports if one.parent == history.parent]
    return prefix in stems if prefix else len(stems) == 1


def _overlap(one: np.ndarray, other: np.ndarray) -> float:
    """The share that two boxes (2, 3) have in common, of the most that they could."""
    common = np.minimum(one[1], other[1]) - np.maximum(one[0], other[0])
    most = np.minimum(one[1] - one[0], other[1] - other[0])
    return float(np.prod(np.maximum(common, 0) / np.maximum(most, 1e-12)))
