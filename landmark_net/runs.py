"""What a detector's run folder records."""

from dataclasses import dataclass

from data_tools.errors import InputError
from data_tools.identity import Seen
from data_tools.training.runs import Run
from data_tools.training.splits import three_way_split
from data_tools.ultrasound.canvas import Canvas
from data_tools.ultrasound.records import UltrasoundRecords
from landmark_net.settings import LandmarkSettings

NETWORK = "network"


@dataclass(frozen=True, kw_only=True)
class LandmarkRun(Run):
    kind = "landmarks"

    settings: LandmarkSettings
    canvas: Canvas
    mean_shape: list[list[float]]  # The training frames' mean points, in canvas pixels.
    seen_frames: list[str]  # Hashes of the training and validation frames.

    @property
    def seen(self) -> Seen:
        patients = (*self.split["train"], *self.split["validation"])
        return Seen(patients, tuple(self.seen_frames), self.signatures) + self.inherited

    def require_canvas(self, records: UltrasoundRecords) -> None:
        if records.canvas != self.canvas:
            raise InputError(
                f"{records.folder}: has {records.canvas}, but {self.folder} has {self.canvas}."
            )


def split_of(records: UltrasoundRecords, settings: LandmarkSettings) -> dict[str, list[str]]:
    shares = settings.validation_share, settings.test_share
    return three_way_split(records.patients, *shares, settings.split_seed)
