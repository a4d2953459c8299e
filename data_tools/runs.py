"""Run folders: settings, split, scale and data location, saved beside the weights."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from data_tools.checkpoints import CHECKPOINT, saved_step
from data_tools.errors import InputError, reading
from data_tools.files import read_versioned, visible, write_json
from data_tools.records import Records
from data_tools.settings import Settings
from data_tools.synthetic import NOTICE

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RUN_FILE = "run.json"
S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Run:
    folder: Path
    kind: str
    settings: dict[str, Any]
    data: str
    data_fingerprint: str
    synthetic: bool
    split: dict[str, list[str]]
    model: dict[str, Any]  # Whatever else this kind of model needs, such as its grid.

    @classmethod
    def open(cls, folder: Path | str, *kinds: str) -> "Run":
        folder = Path(folder)
        content = read_versioned(folder, RUN_FILE, "a run folder", FORMAT_VERSION)
        del content["format_version"]
        with reading(folder / RUN_FILE, "a run description"):
            run = cls(folder, **content)
        if run.kind not in kinds:
            raise InputError(f"{folder}: is a {run.kind} run, not a {' or '.join(kinds)} run.")
        return run

    @classmethod
    def start(
        cls,
        folder: Path,
        kind: str,
        settings: Settings,
        records: Records,
        split: dict[str, list[str]],
        model: dict[str, Any],
        extendable: bool = False,
    ) -> "Run":
        """Makes the run folder, or checks that the one there is this same run.

        An `extendable` run, one without a schedule, may be given more steps.
        """
        content = {
            "kind": kind,
            "settings": asdict(settings),
            "data": str(records.folder.resolve()),
            "data_fingerprint": records.fingerprint,
            "synthetic": records.synthetic,
            "split": split,
            "model": model,
        }
        run = cls(folder, **json.loads(json.dumps(content)))
        if folder.exists() and visible(folder) and not (folder / RUN_FILE).exists():
            raise InputError(f"{folder}: holds other files and is no run. Choose a new --run_dir.")
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".run.lock"):
            if (folder / RUN_FILE).exists():
                cls.open(folder, kind)._check_continued_by(run, extendable)
            write_json(folder / RUN_FILE, {"format_version": FORMAT_VERSION, **content})
        run.announce()
        return run

    def settings_as(self, kind: type[S]) -> S:
        with reading(self.folder / RUN_FILE, "a run description"):
            return kind(**self.settings)

    def announce(self) -> None:
        if self.synthetic:
            log.warning("%s: %s", self.folder, NOTICE)

    def describe(self) -> str:
        """The settings as a Markdown table."""
        rows = {**self.settings, "data": self.data}
        table = "\n".join(f"| {name} | `{value}` |" for name, value in rows.items())
        return f"{NOTICE if self.synthetic else ''}\n\n| Setting | Value |\n| - | - |\n{table}"

    def require_trained(self, folder: Path) -> None:
        """Refuses a job that has saved nothing, and says so if it has not finished."""
        step, steps = saved_step(folder / CHECKPOINT), self.settings["steps"]
        if not step:
            raise InputError(f"{folder}: has no checkpoint yet. Run its training command.")
        if step < steps:
            log.warning("%s: is trained to step %d of %d only.", folder, step, steps)

    def records_folder(self, given: Path | None) -> Path:
        if given is None and not Path(self.data).exists():
            raise InputError(f"{self.folder}: its records are not at {self.data}. Pass --data.")
        return given or Path(self.data)

    def _check_continued_by(self, new: "Run", extendable: bool) -> None:
        changes = [
            f"--{name} was {self.settings.get(name)} and is now {value}"
            for name, value in new.settings.items()
            if value != self.settings.get(name)
            and not (name == "steps" and extendable and value > self.settings[name])
        ]
        if new.data_fingerprint != self.data_fingerprint:
            changes.append(f"the records differ from those it began with, in {self.data}")
        elif not changes and (new.split, new.model) != (self.split, self.model):
            changes.append("its split or its starting point differs")
        if changes:
            raise InputError(
                f"{self.folder}: holds another run: {'; '.join(changes)}. "
                "Choose a new --run_dir, or put the settings back to resume."
            )
        if new.settings != self.settings:
            before, after = self.settings["steps"], new.settings["steps"]
            log.warning("Extending %s from %d to %d steps.", self.folder, before, after)


class Busy(InputError):
    """Another process holds the folder."""


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """One writer at a time. The lock dies with its process, so `kill -9` leaves none behind."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise Busy(f"{folder}: another process is writing here.") from None
    try:
        for abandoned in folder.glob(".partial-*.npz"):
            abandoned.unlink()
        yield
    finally:
        lock.release()
