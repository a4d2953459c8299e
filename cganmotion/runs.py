"""What a motion model's run folder records."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cganmotion.settings import BasisSettings, Folds, GanSettings
from data_tools.errors import InputError, Problems
from data_tools.identity import KnownPatients
from data_tools.motion_records import MotionGrids, MotionRecords
from data_tools.training.runs import Run
from data_tools.training.splits import fold_split

# Of a basis model.
NETWORK, POPULATION = "network", "population.npz"
SHIPPED_PCA = "pca.npz"  # The shipped GAN's baseline, since its records are not shipped.


@dataclass(frozen=True)
class Member:
    """One GAN of the ensemble."""

    index: int
    groups: list[int]  # Its own, and any that were too small for a GAN of their own.
    size: int

    @property
    def name(self) -> str:
        return f"member{self.index}"


@dataclass(frozen=True, kw_only=True)
class MotionRun(Run):
    grids: MotionGrids
    training_images: list[str]  # Hashes, by which a training patient is known under any name.

    @property
    def seen(self) -> KnownPatients:
        own = KnownPatients(
            tuple(self.split["train"]), tuple(self.training_images), self.signatures
        )
        return own + self.inherited

    def require_grids(self, records: MotionRecords) -> None:
        if records.grids != self.grids:
            raise InputError(
                f"{records.folder}: has {records.grids}, but {self.name} has {self.grids}."
            )


@dataclass(frozen=True, kw_only=True)
class GanRun(MotionRun):
    kind = "cgan"
    shipped = Path(__file__).parent / "pretrained" / "gan"

    settings: GanSettings
    scale_mm: float  # The displacement that G's tanh calls 1.
    members: list[Member]

    @classmethod
    def migrated(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Before format version 4, an unset rate was G's, and Eq. 1 weighed as on its own grid."""
        earlier = {"l2_grid": MotionGrids(**values["grids"]).field_size, "cosine_decay": False}
        settings = earlier | values["settings"]
        unset = (n for n in ("discriminator_rate", "conditioner_rate") if settings.get(n) is None)
        return values | {"settings": settings | dict.fromkeys(unset, settings["learning_rate"])}

    @property
    def extendable(self) -> bool:
        return not self.settings.cosine_decay

    def trained_members(self) -> list[Path]:
        """Each member's weights. A refusal names all the members that have none."""
        paths, problems = [], Problems()
        for member in self.members:
            with problems.gather():
                paths.append(self.trained_model(member.name, self.settings.steps))
        problems.raise_if_any()
        return paths


@dataclass(frozen=True, kw_only=True)
class BasisRun(MotionRun):
    kind = "basis"

    settings: BasisSettings
    light: bool = False  # The network's decoder. Runs of format version 1 have the heavier one.


def split_of(records: MotionRecords, folds: Folds) -> dict[str, list[str]]:
    split = fold_split(
        records.patients, folds.folds, folds.fold, folds.split_seed, folds.validation_patients
    )
    trained = {name: records.seen([name]) for name in split["train"]}
    everyone = sum(trained.values(), KnownPatients())
    for name in split["validation"] + split["test"]:
        if records.is_among(name, everyone):
            twin = next(twin for twin, seen in trained.items() if records.is_among(name, seen))
            raise InputError(
                f"{records.folder}: {name} and {twin} have the same MR or name, so holding one out "
                "would hold out nothing. Put their simulations in one folder and convert again."
            )
    return split
