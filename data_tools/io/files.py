"""Output that appears whole or not at all, and versioned JSON."""

import glob
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from data_tools.errors import InputError, check_bytes, reading

_LISTING = ".written.json"
_HDF5_OVERHEAD_BYTES = 2**20


def has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def natural_order(path: Path) -> list[int | str]:
    """A sort key under which frame2 comes before frame10."""
    parts = re.split(r"([0-9]+)", path.as_posix())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def visible(folder: Path, pattern: str = "*") -> list[Path]:
    """The matches in natural order, without hidden files such as macOS's `._` twins."""
    found = folder.glob(pattern)
    shown = (p for p in found if not any(n.startswith(".") for n in p.relative_to(folder).parts))
    return sorted(shown, key=natural_order)


def safe_name(text: str) -> str:
    """Users' text as one harmless part of a file name."""
    return re.sub(r"[^\w.-]+", "_", text).lstrip(".")[-80:] or "_"


def user_cache() -> Path:
    """For what can always be made again."""
    return (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "prostate-biopsy-models"
    )


def check_apart(output: Path, *inputs: Path | None) -> None:
    """Writing `output` replaces it whole, so no input may be it or lie in it."""
    for path in inputs:
        if path and any(output.resolve() in (one, *one.parents) for one in _places(path)):
            raise InputError(f"{path}: is an input, and --output={output} would replace it.")


def _places(path: Path) -> tuple[Path, Path]:
    """Where a link lies, and where it leads."""
    return path.parent.resolve() / path.name, path.resolve()


def _beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")


@contextmanager
def atomic_file(path: Path, expected_bytes: int = 0) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` if the block succeeds."""
    partial = _beside(path)
    try:
        if expected_bytes:
            require_room(path.parent, expected_bytes)
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_room(folder: Path, size: int) -> None:
    """HDF5 crashes when a write fails, so its writers ask first."""
    size += _HDF5_OVERHEAD_BYTES
    if shutil.disk_usage(folder).free < size:
        raise InputError(f"{folder}: its disk has no room for {size / 2**20:,.1f} MB.")
    if hasattr(os, "posix_fallocate"):  # Only allocating shows a quota.
        with tempfile.TemporaryFile(dir=folder) as probe:
            os.posix_fallocate(probe.fileno(), 0, size)


def check_replaceable(path: Path, is_earlier_output: Callable[[Path], object]) -> None:
    """A command's output file replaces only its own kind."""
    try:
        replaceable = not path.exists() or is_earlier_output(path)
    except InputError:
        replaceable = False
    if not replaceable:
        raise InputError(
            f"{path}: exists, and is not as this command writes it. "
            "Choose a new --output, or remove it."
        )


@contextmanager
def output_file(path: Path, is_earlier_output: Callable[[Path], object]) -> Iterator[None]:
    """Guards a command's output file while the block makes it."""
    check_replaceable(path, is_earlier_output)
    with _sole_writer(path):
        yield


@contextmanager
def atomic_folder(path: Path, replaces: str | None = None) -> Iterator[Path]:
    """Yields a temporary folder that becomes `path` if the block succeeds.

    `path` must be new or empty, or hold nothing but an earlier output of the kind `replaces`.
    """
    path = path.resolve()
    _check_folder(path, replaces)
    with _sole_writer(path):
        partial = _beside(path)
        partial.mkdir()
        try:
            yield partial
            if replaces:
                write_json(partial / _LISTING, {"kind": replaces, "files": _contents(partial)})
            _check_folder(path, replaces)
            if path.exists():
                shutil.rmtree(path)
            partial.rename(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def no_folder(path: Path, replaces: str) -> Iterator[None]:
    """`atomic_folder` for a run that has nothing to put there: an earlier run's folder goes."""
    if stale := folder_kind(path) == replaces:
        _check_folder(path, replaces)
    with _sole_writer(path):
        yield
        if stale:
            shutil.rmtree(path.resolve())


@contextmanager
def _sole_writer(path: Path) -> Iterator[None]:
    """With the lock, any partial copy of `path` is one that a killed process left behind."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.writing"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"{path}: another process is writing it.") from None
    try:
        for abandoned in path.parent.glob(f".partial-{'?' * 8}-{glob.escape(path.name)}"):
            (shutil.rmtree if abandoned.is_dir() else os.unlink)(abandoned)
        yield
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


def folder_kind(folder: Path) -> str | None:
    """The kind of output that this folder is, if a command wrote it."""
    return read_json(folder / _LISTING).get("kind") if (folder / _LISTING).is_file() else None


def users_files(folder: Path) -> list[Path]:
    """Every visible file below, but those in a folder that a command wrote there."""
    written = {listing.parent for listing in folder.glob(f"*/**/{_LISTING}")}
    return [p for p in visible(folder, "**/*") if p.is_file() and written.isdisjoint(p.parents)]


def output_kind(path: Path) -> str | None:
    """The kind of output that wrote this file, if it still lies where it was written."""
    listing = path.resolve().with_name(_LISTING) if path.is_file() else None
    content = read_json(listing) if listing and listing.is_file() else {}
    return content.get("kind") if path.resolve().name in content.get("files", []) else None


def _contents(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.name not in (_LISTING, ".DS_Store"))
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _check_folder(path: Path, kind: str | None) -> None:
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if kind and (path / _LISTING).is_file():
        listing = read_json(path / _LISTING)
        if listing.get("kind") == kind and set(_contents(path)) <= set(listing.get("files", [])):
            return
    raise InputError(f"{path}: already holds other files. Choose a new --output, or remove it.")


def write_json(path: Path, content: dict[str, Any], indent: int | None = 1) -> None:
    with atomic_file(path) as partial:
        partial.write_text(json.dumps(content, indent=indent, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    with reading(path, "JSON"):
        check_bytes(path, 2**28)
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise InputError(f"{path}: must hold a JSON object.")
    return content


def read_versioned(folder: Path, name: str, what: str, newest: int) -> dict[str, Any]:
    """Reads the file that describes a folder, and refuses formats from a later release."""
    if not (folder / name).is_file():
        raise InputError(f"{folder}: is not {what}: it has no {name}.")
    content = read_json(folder / name)
    version = content.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{folder / name}: has no format version, so this is not {what}.")
    if version > newest:
        raise InputError(
            f"{folder / name}: has format version {version}, newer than this release reads "
            f"({newest}). Upgrade the package."
        )
    return content
