"""A command's output replaces only what that command wrote, and only if it is unchanged."""

import glob
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from data_tools.errors import InputError
from data_tools.io.files import atomic_file, partial_path, read_json, visible, write_json

# The kind of an output, and the digest of each of its files. A lone file's lies beside it.
_LISTING = ".written.json"
_LEFT_BY_BROWSING = (".DS_Store", "Thumbs.db")
_WAY_OUT = "Choose a new --output, or remove it."


def check_apart(output: Path, *inputs: Path | None) -> None:
    """Writing `output` replaces it whole, so no input may be it or lie in it."""
    for path in inputs:
        if path and any(output.resolve() in (one, *one.parents) for one in _places(path)):
            raise InputError(f"{path}: is an input, and --output={output} would replace it.")


def _places(path: Path) -> tuple[Path, Path]:
    """Where a link lies, and where it leads."""
    return path.parent.resolve() / path.name, path.resolve()


def check_replaceable(path: Path, kind: str) -> None:
    listing = _read_listing(_listing_of(path))
    if path.exists() and (listing.get("kind") != kind or _is_changed(path, path.name, listing)):
        raise InputError(f"{path}: exists, and is not as this command wrote it. {_WAY_OUT}")


@contextmanager
def output_file(path: Path, kind: str) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` if the block succeeds."""
    check_replaceable(path, kind)
    with _sole_writer(path):
        with atomic_file(path) as partial:
            yield partial
            digest = _digest(partial)
            check_replaceable(path, kind)
        write_json(_listing_of(path), {"kind": kind, "files": {path.name: digest}})


@contextmanager
def atomic_folder(path: Path, replaces: str | None = None) -> Iterator[Path]:
    """Yields a temporary folder that becomes `path` if the block succeeds.

    `path` must be new or empty, or hold nothing but an earlier output of the kind `replaces`.
    """
    path = path.resolve()
    _check_folder(path, replaces)
    with _sole_writer(path):
        partial = partial_path(path)
        partial.mkdir()
        try:
            yield partial
            if replaces:
                files = {name: _digest(partial / name) for name in _contents(partial)}
                write_json(partial / _LISTING, {"kind": replaces, "files": files})
            _check_folder(path, replaces)
            if path.exists():
                shutil.rmtree(path)
            partial.rename(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def no_folder(path: Path, replaces: str) -> Iterator[None]:
    """`atomic_folder` for a run that has nothing to put there: an earlier run's folder goes."""
    if stale := _read_listing(path / _LISTING).get("kind") == replaces:
        _check_folder(path, replaces)
    with _sole_writer(path):
        yield
        if stale:
            _check_folder(path, replaces)
            shutil.rmtree(path.resolve())


class Busy(InputError):
    """Another process is writing there."""


@contextmanager
def exclusive(path: Path, lock: Path | None = None, partial: str = ".partial-*") -> Iterator[None]:
    """One writer at a time, of a folder unless another `lock` is named.

    The lock dies with its process, so whatever matches `partial` was left by one that was killed.
    """
    lock = lock or path / ".lock"
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise Busy(f"{path}: another process is writing it.") from None
    with held:
        for abandoned in lock.parent.glob(partial):
            (shutil.rmtree if abandoned.is_dir() else os.unlink)(abandoned)
        yield


@contextmanager
def _sole_writer(path: Path) -> Iterator[None]:
    lock = path.with_name(f".{path.name}.writing")
    with (
        ExitStack() as afterwards,
        exclusive(path, lock, f".partial-{'?' * 8}-{glob.escape(path.name)}"),
    ):
        afterwards.callback(lock.unlink, missing_ok=True)
        yield


def users_files(folder: Path) -> list[Path]:
    """Every visible file below, but those in a folder that a command wrote there."""
    written = {listing.parent for listing in folder.glob(f"*/**/{_LISTING}")}
    return [p for p in visible(folder, "**/*") if p.is_file() and written.isdisjoint(p.parents)]


def output_kind(path: Path) -> str | None:
    """The kind of output that wrote this file, if it still lies where it was written."""
    listing = _read_listing(path.resolve().with_name(_LISTING)) if path.is_file() else {}
    return listing.get("kind") if path.resolve().name in listing.get("files", ()) else None


def _check_folder(path: Path, kind: str | None) -> None:
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    listing, names = _read_listing(path / _LISTING), _contents(path)
    if not kind or listing.get("kind") != kind or set(names) - set(listing.get("files", ())):
        raise InputError(f"{path}: already holds other files. {_WAY_OUT}")
    if changed := [name for name in names if _is_changed(path / name, name, listing)]:
        raise InputError(
            f"{path / changed[0]}: may have been changed since it was written, so it is kept. "
            f"Move it out of {path}, or choose a new --output."
        )


def _is_changed(path: Path, name: str, listing: dict[str, Any]) -> bool:
    digests = listing.get("files")
    return not isinstance(digests, dict) or digests.get(name) != _digest(path)


def _digest(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _contents(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.name not in (_LISTING, *_LEFT_BY_BROWSING))
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _listing_of(file: Path) -> Path:
    return file.with_name(f".{file.name}{_LISTING}")


def _read_listing(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
