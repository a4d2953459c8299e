"""The layout that users bring: one folder per patient."""

from pathlib import Path

import numpy as np

from data_tools.errors import InputError
from data_tools.identity import patient_key
from data_tools.io.files import visible
from data_tools.io.text import read_numbers
from data_tools.volumes import find_volume

CENTRE_FILE = "centre.txt"


def patient_folders(folder: Path, output: Path) -> list[Path]:
    """The folders inside, other than `output`; or `folder` itself if it holds an MR."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder.")
    if find_volume(folder, "mr"):
        return [folder.resolve()]
    inside = (path for path in visible(folder) if path.is_dir() and path.name != "__MACOSX")
    patients = [path for path in inside if path.resolve() != output.resolve()]
    if not patients:
        raise InputError(f"{folder}: holds no patient folders. Each needs an MR named mr.*.")
    spellings: dict[str, str] = {}
    for name in (path.name for path in patients):
        if (first := spellings.setdefault(patient_key(name), name)) != name:
            raise InputError(f"{folder}: {first} and {name} are two spellings of one patient.")
    return patients


def given_centre(folder: Path) -> np.ndarray | None:
    path = folder / CENTRE_FILE
    return read_numbers(path, 3, "a position in RAS mm") if path.exists() else None
