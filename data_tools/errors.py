"""The one error that users see, and ways to gather it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

MAX_VOXELS = 2**30
MAX_TEXT_BYTES = 2**30


class InputError(Exception):
    """Something the user can put right. The message names the file, the cause and the way out."""


class Problems:
    """Gathers errors, so that one pass reports every bad file."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    @contextmanager
    def gather(self, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if prefix + str(error) not in self.messages:
                self.messages.append(prefix + str(error))

    def raise_if_any(self, advice: str = "") -> None:
        if self.messages:
            raise InputError("\n".join([*self.messages, advice]).strip())


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turns whatever a third-party parser raises into an error that names the file."""
    if not path.exists():
        raise InputError(f"{path}: no such file.")
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1][:200]
        raise InputError(
            f"{path}: cannot be read as {kind}; it may be truncated or damaged ({cause})."
        ) from error


def check_shape(path: Path, shape: Sequence[int]) -> None:
    """Refuses an absurd header before anything is allocated for it."""
    if not 0 < math.prod(int(length) for length in shape) <= MAX_VOXELS:
        size = " x ".join(str(length) for length in shape)
        raise InputError(f"{path}: declares a size of {size}; the limit is {MAX_VOXELS:,} values.")


def check_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> None:
    if path.stat().st_size > limit:
        raise InputError(f"{path}: is larger than the limit of {limit // 2**20:,} MB.")
