"""What `--input` names: an image, a sweep, a folder or a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from data_tools.errors import InputError
from data_tools.io.dicom import is_placed_series
from data_tools.io.files import has_suffix, users_files
from data_tools.io.frame_files import is_sweep, read_frames
from data_tools.io.tables import TABLE_SUFFIXES, Row, read_table
from data_tools.settings import SweepGeometry
from data_tools.sweeps import SPLIT_SCREEN, Sweep, as_sweep, row_geometry
from data_tools.ultrasound.annotations import named_frame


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
        sweep = as_sweep(self.path, stored, geometry, first)
        if len(sweep.planes) > 1:
            raise InputError(f"{self.path}: {SPLIT_SCREEN}")
        frame = named_frame(row, sweep) if row else None
        whole = ""
        if row and lone and sweep.is_placed:
            whole = "/".join(filter(None, map(row.text, ("patient", "sweep")))) or row.table.stem
        return Part(sweep, range(len(sweep.frames)) if frame is None else [frame], first, whole)


def list_inputs(source: Path, geometry: SweepGeometry) -> list[Input]:
    if source.is_file() and has_suffix(source, TABLE_SUFFIXES):
        rows = read_table(source, ["image"])
        if empty := [row for row in rows if not row.text("image")]:
            raise InputError(f"{empty[0].place}: image is empty.")
        return [Input(row.text("image"), row.path("image"), row) for row in rows]
    if not source.is_dir() or geometry.placing_flags or is_placed_series(source):
        return [Input(source.name, source)]
    if not (files := list(filter(is_sweep, users_files(source)))):
        raise InputError(f"{source}: holds no images.")
    return [Input(path.relative_to(source).as_posix(), path) for path in files]
