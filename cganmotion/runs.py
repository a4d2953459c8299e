"""What a motion model's run folder records."""

from dataclasses import dataclass

from cganmotion.gan.groups import Member
from cganmotion.settings import BasisSettings, Folds, GanSettings
from data_tools.errors import InputError
from data_tools.motion_records import MotionGrids, MotionRecords
from data_tools.training.runs import Run
from data_tools.training.splits import fold_split


@dataclass(frozen=True, kw_only=True)
class MotionRun(Run):
    grids: MotionGrids
    training_images: list[str]  # Hashes, by which a training patient is known under any name.

    def known_patients(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        patients, hashes = tuple(self.split["train"]), tuple(self.training_images)
        if self.inherited:
            return patients + self.inherited.patients, hashes + self.inherited.hashes
        return patients, hashes

    def require_grids(self, records: MotionRecords) -> None:
        if records.grids != self.grids:
            raise InputError(
                f"{records.folder}: has {records.grids}, but {self.folder} has {self.grids}."
            )


@dataclass(frozen=True, kw_only=True)
class GanRun(MotionRun):
    kind = "cgan"

    settings: GanSettings
    scale_mm: float  # The displacement that G's tanh calls 1.
    members: list[Member]

    @property
    def extendable(self) -> bool:
        return not self.settings.cosine_decay


@dataclass(frozen=True, kw_only=True)
class BasisRun(MotionRun):
    kind = "basis"

    settings: BasisSettings
    light: bool = False  # The network's decoder. Runs of format version 1 have the heavier one.


def split_of(records: MotionRecords, folds: Folds) -> dict[str, list[str]]:
    split = fold_split(
        records.patients, folds.folds, folds.fold, folds.split_seed, folds.validation_patients
    )
    trained = {records.image_hashes[name]: name for name in split["train"]}
    for name in split["validation"] + split["test"]:
        if twin := trained.get(records.image_hashes[name]):
            raise InputError(
                f"{records.folder}: {name} and {twin} have the same MR, so holding one out would "
                "hold out nothing. Put their simulations in one folder and convert again."
            )
    return split
