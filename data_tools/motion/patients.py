"""The layout that users bring: one folder per patient."""

import re
from pathlib import Path

import numpy as np

from data_tools.errors import InputError, reading
from data_tools.io.files import visible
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
    return patients


def patient_key(name: str) -> str:
    """The same for names that differ only in case, spaces or leading zeros."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", " ".join(name.casefold().split()))


def given_centre(folder: Path) -> np.ndarray | None:
    path = folder / CENTRE_FILE
    if not path.exists():
        return None
    with reading(path, "three numbers separated by spaces, in RAS mm"):
        return np.loadtxt(path, encoding="utf-8-sig").reshape(3)
