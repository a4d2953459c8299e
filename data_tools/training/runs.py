"""Run folders: settings, split, scale and data location, saved beside the weights."""

import logging
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

from filelock import FileLock

from data_tools.errors import InputError, reading
from data_tools.identity import KnownPatients
from data_tools.io.files import read_versioned, structured, visible, write_json
from data_tools.io.provenance import NOTICE
from data_tools.settings import Settings
from data_tools.training import checkpoints, migrations
from data_tools.training.checkpoints import CHECKPOINT, MODEL

log = logging.getLogger(__name__)

FORMAT_VERSION = 4
RUN_FILE = "run.json"
PRETRAINED = Path("pretrained")  # In place of a run folder, it names the shipped model.
_RUN_FILES = (RUN_FILE, CHECKPOINT, MODEL, migrations.VERSION_1_CHECKPOINT)


class TrainingData(Protocol):
    """What a run notes of its data, such as a folder of records."""

    @property
    def folder(self) -> Path: ...
    @property
    def fingerprint(self) -> str: ...
    @property
    def synthetic(self) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class Inherited(KnownPatients):
    """The run that another began from, and whom it and its own forebears had seen."""

    folder: str
    # Those of them who only chose among weights, and so may do that again.
    validated: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True, kw_only=True)
class Run:
    """Each kind of model has a subclass, with whatever else it needs."""

    kind: ClassVar[str]
    shipped: ClassVar[Path | None] = None  # The package's own run of this kind.

    folder: Path
    settings: Settings
    data: str
    data_fingerprint: str
    synthetic: bool
    split: dict[str, list[str]]
    inherited: Inherited | None = None
    signatures: tuple[str, ...] = field(default=(), compare=False)  # Of the images that it saw.

    @classmethod
    def open(cls, path: Path | str) -> Self:
        return open_run(path, cls)

    @classmethod
    def begun_in(cls, folder: Path | str) -> Self | None:
        """The run that training into `folder` would resume."""
        return cls.open(folder) if (Path(folder) / RUN_FILE).exists() else None

    @classmethod
    def start(
        cls, folder: Path | str, records: TrainingData, source: Run | None = None, **values: Any
    ) -> Self:
        """Makes the run folder, or checks that the one there is this same run."""
        folder = Path(folder)
        run = cls(
            folder=folder,
            data=str(records.folder.resolve()),
            data_fingerprint=records.fingerprint,
            synthetic=records.synthetic,
            inherited=source.bequest() if source else None,
            **values,
        )
        if source and source.folder.resolve() == folder.resolve():
            raise InputError(f"{folder}: cannot start from itself. Choose a new --run_dir.")
        if folder.exists() and visible(folder) and not (folder / RUN_FILE).exists():
            raise InputError(f"{folder}: holds other files and is no run. Choose a new --run_dir.")
        folder.mkdir(parents=True, exist_ok=True)
        content = asdict(run)
        del content["folder"]
        with FileLock(folder / ".run.lock"):
            if (folder / RUN_FILE).exists():
                cls.open(folder)._check_continued_by(run)
            header = {"format_version": FORMAT_VERSION, "kind": cls.kind}
            write_json(folder / RUN_FILE, header | content)
        run.announce()
        return run

    @classmethod
    def migrated(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A description of any format version, in today's form."""
        return values

    @property
    def is_shipped(self) -> bool:
        return self.folder == self.shipped

    @property
    def name(self) -> str:
        """As a user gives it, wherever the package is installed."""
        return str(PRETRAINED if self.is_shipped else self.folder.resolve())

    @property
    def evaluation_folder(self) -> Path:
        """Nothing is written into the package."""
        return (Path() if self.is_shipped else self.folder) / "evaluation"

    @property
    def extendable(self) -> bool:
        """A run whose rates follow no schedule may be given more steps."""
        return False

    @property
    def seen(self) -> KnownPatients:
        """Whoever shaped the weights, in this run or in one that it began from."""
        raise NotImplementedError

    def bequest(self) -> Inherited:
        """What a run that starts from this one has to know of it."""
        return Inherited(folder=self.name, **asdict(self.seen))

    def announce(self) -> None:
        if self.synthetic:
            log.warning("%s: %s", PRETRAINED if self.is_shipped else self.folder, NOTICE)

    def describe(self) -> str:
        """The settings as a Markdown table."""
        rows = {**asdict(self.settings), "data": self.data}
        rows |= {"init_from": self.inherited.folder} if self.inherited else {}
        table = "\n".join(f"| {name} | `{value}` |" for name, value in rows.items())
        return f"{NOTICE if self.synthetic else ''}\n\n| Setting | Value |\n| - | - |\n{table}"

    def trained_model(self, job: str, steps: int) -> Path:
        """The weights for inference. Refuses a job that has none, and says if it is unfinished."""
        folder = self.folder / job
        if not checkpoints.read_notes(folder / MODEL):
            raise InputError(f"{folder}: has no checkpoint to use yet. Run its training command.")
        if 0 < (step := checkpoints.saved_step(folder)) < steps:
            log.warning("%s: is trained to step %d of %d only.", folder, step, steps)
        return folder / MODEL

    def records_folder(self, given: Path | str | None) -> Path:
        if given is None and self.is_shipped:
            raise InputError(f"{PRETRAINED}: comes with no records. Pass yours as --data.")
        if given is None and not Path(self.data).exists():
            raise InputError(f"{self.folder}: its records are not at {self.data}. Pass --data.")
        return Path(given or self.data)

    def _check_continued_by(self, new: Self) -> None:
        before, after = asdict(self.settings), asdict(new.settings)
        changes = [
            f"--{name} was {before[name]} and is now {value}"
            for name, value in after.items()
            if value != before[name]
            and not (name == "steps" and self.extendable and value > before[name])
        ]
        same = replace(new, folder=self.folder, data=self.data, settings=self.settings)
        if new.data_fingerprint != self.data_fingerprint:
            changes.append(f"the records differ from those it began with, in {self.data}")
        elif new.inherited != self.inherited:
            changes.append(f"--init_from was {self.inherited and self.inherited.folder}")
        elif not changes and same != self:
            changes.append("its split or its starting point differs")
        if changes:
            raise InputError(
                f"{self.folder}: holds another run: {'; '.join(changes)}. "
                "Choose a new --run_dir, or put the settings back to resume."
            )
        if before != after:
            log.warning(
                "Extending %s from %d to %d steps.", self.folder, before["steps"], after["steps"]
            )


def open_run[R: Run](path: Path | str, *kinds: type[R]) -> R:
    """`path` is the run's folder, a folder inside it, or one of its checkpoint files.

    `pretrained` is the shipped run, unless the user has a run of that name.
    """
    if Path(path) == PRETRAINED and not (PRETRAINED / RUN_FILE).exists():
        if not (folder := kinds[0].shipped):
            raise InputError(f"{path}: no {kinds[0].kind} model is shipped. Name a run folder.")
    else:
        folder = _enclosing_run(Path(path).expanduser())
    content = read_versioned(folder, RUN_FILE, "a run folder", FORMAT_VERSION)
    with reading(folder / RUN_FILE, "a run description"):
        for kind in kinds:
            if content["kind"] == kind.kind:
                values = migrations.current_description(content) | {"folder": folder}
                return structured(kind.migrated(values), kind)
        wanted = " or ".join(kind.kind for kind in kinds)
        raise InputError(f"{folder}: is a {content['kind']} run, not a {wanted} run.")


def _enclosing_run(path: Path) -> Path:
    if path.is_file() and path.name not in _RUN_FILES:
        raise InputError(f"{path}: is not a run's {CHECKPOINT} or {MODEL}. Name its run folder.")
    if not path.exists():
        raise InputError(f"{path}: is not a run folder: there is no such folder.")
    nearby = [path, *path.parents[:2], *path.resolve().parents[:2]]
    return next((folder for folder in nearby if (folder / RUN_FILE).is_file()), path)
