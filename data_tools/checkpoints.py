"""Checkpoints: named plain arrays in one `.npz`, replaced atomically. Loading runs no code."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from data_tools.errors import InputError, check_shape, reading
from data_tools.files import atomic_file

CHECKPOINT = "checkpoint.npz"


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with atomic_file(path) as partial:
        np.savez(partial, allow_pickle=False, **arrays)


def load_arrays(path: Path, *names: str) -> dict[str, np.ndarray]:
    with reading(path, "a checkpoint"), np.load(path, allow_pickle=False) as archive:
        check_shape(path, [sum(item.file_size for item in archive.zip.infolist()) // 4])
        arrays = {name: archive[name] for name in names}
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise InputError(f"{path}: holds NaN or infinite values.")
    return arrays


def saved_step(path: Path) -> int:
    return int(load_arrays(path, "step")["step"]) if path.exists() else 0


def restore(path: Path, variables: Mapping[str, Any]) -> None:
    for name, array in load_arrays(path, *variables).items():
        if array.shape != tuple(variables[name].shape):
            raise InputError(f"{path}: {name} does not fit the settings of this run.")
        variables[name].assign(array)
