"""What `--input` names: an image, a sweep, a folder or a table."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from data_tools.errors import InputError
from data_tools.frame_files import is_sweep, read_frames
from data_tools.io.dicom import is_placed_series
from data_tools.io.files import has_suffix, report_left_out
from data_tools.io.outputs import users_files
from data_tools.io.tables import TABLE_SUFFIXES, Row, read_table
from data_tools.io.text import binary_kind
from data_tools.settings import SweepGeometry
from data_tools.sweeps import SPLIT_SCREEN, Sweep, row_geometry, sweep_of_frames
from data_tools.ultrasound.annotations import named_frame

log = logging.getLogger(__name__)

_WIDEST_STEP_MM, _MOST_SLIP_MM = 20.0, 1.0  # From one slice to the next: along, and sideways.


@dataclass(frozen=True, eq=False)
class Part:
    """The frames of one file that are asked for."""

    sweep: Sweep
    frames: Sequence[int]
    first: int = 0  # The number of the file's first frame in its sweep.
    whole: str = ""  # The name of that sweep, if it is spread over several files.


@dataclass(frozen=True)
class Input:
    name: str
    path: Path
    row: Row | None = None

    @property
    def place(self) -> str:
        """To put before a message."""
        return f"{self.row.place}: " if self.row else ""

    @property
    def names_its_sweep(self) -> bool:
        return bool(self.row and self.row.text("sweep"))

    def read(self, geometry: SweepGeometry) -> Part:
        row = self.row
        geometry = row_geometry(row, geometry) if row else geometry
        stored, first = read_frames(self.path, geometry), 0
        lone = row is not None and len(stored.pixels) == 1
        placed_by_flags = geometry.placing_flags and stored.poses is None
        if row and lone and (placed_by_flags or row.text("frame").isdecimal()):
            if not row.text("frame"):
                raise InputError("needs its place in its sweep in the column `frame`, from 0.")
            first = row.index("frame")
        sweep = sweep_of_frames(self.path, stored, geometry, first)
        if len(sweep.planes) > 1:
            raise InputError(f"{self.path}: {SPLIT_SCREEN}")
        frame = named_frame(row, sweep) if row else None
        whole = ""
        if row and lone and sweep.is_placed:
            whole = "/".join(filter(None, map(row.text, ("patient", "sweep")))) or row.table.stem
        return Part(sweep, range(len(sweep.frames)) if frame is None else [frame], first, whole)


def sweeps_among(parts: dict[int, Part], declared: bool) -> Iterator[dict[int, Part]]:
    """Placed single images are one sweep if the user has `declared` so, or if they stack up."""
    keys, sweeps = list(parts), [part.sweep for part in parts.values()]
    poses = np.array([sweep.middle_pose for sweep in sweeps])
    normal = np.cross(*poses[0, :3, :2].T)
    normal /= np.linalg.norm(normal)
    heights = poses[:, :3, 3] @ normal
    order = np.argsort(heights, kind="stable")
    steps = np.diff(poses[order, :3, 3], axis=0)
    along = steps @ normal
    stacked = (
        len({sweep.frames.shape for sweep in sweeps}) == 1
        and np.allclose(poses[:, :3, :2], poses[0, :3, :2], atol=0.1 * sweeps[0].spacing.min())
        and np.allclose([sweep.spacing for sweep in sweeps], sweeps[0].spacing, rtol=1e-3)
        and ((along > 0) & (along <= _WIDEST_STEP_MM)).all()
        and np.allclose(steps, np.outer(along, normal), atol=_MOST_SLIP_MM)
    )
    if stacked or declared:
        numbered = len({part.first for part in parts.values()}) == len(parts)
        ordered = (
            sorted(keys, key=lambda key: parts[key].first)
            if numbered
            else np.take(keys, order).tolist()
        )
        yield {key: parts[key] for key in ordered}
        return
    log.info(
        "%s: its %d images do not stack up, so each is taken alone. A column `sweep` joins them.",
        parts[keys[0]].whole,
        len(parts),
    )
    yield from ({key: replace(part, whole="")} for key, part in parts.items())


def list_inputs(source: Path, geometry: SweepGeometry) -> list[Input]:
    if source.is_file() and has_suffix(source, TABLE_SUFFIXES):
        rows = read_table(source, ["image"])
        if empty := [row for row in rows if not row.text("image")]:
            raise InputError(f"{empty[0].place}: image is empty.")
        return [Input(row.text("image"), row.path("image"), row) for row in rows]
    if not source.is_dir() or geometry.placing_flags or is_placed_series(source):
        return [Input(source.name, source)]
    every = users_files(source)
    if not (files := list(filter(is_sweep, every))):
        raise InputError(f"{source}: holds no images.")
    others = [path for path in every if binary_kind(path) and not is_sweep(path)]
    report_left_out(source, others, "not in a format of frames")
    return [Input(path.relative_to(source).as_posix(), path) for path in files]
