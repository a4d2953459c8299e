"""Ultrasound records: one shard per patient, with each frame on the canvas and its landmarks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_tools.io.records import Records
from data_tools.ultrasound.canvas import Canvas
from data_tools.ultrasound.contours import LANDMARKS


@dataclass(frozen=True, eq=False)
class Frame:
    patient: str
    record: int
    image: str
    frame: int
    sweep: str | None  # Frames of one sweep with successive numbers are neighbours.
    pixel_hash: str
    points: np.ndarray  # (6, 2) in canvas pixels


class UltrasoundRecords(Records):
    kind = "ultrasound"

    def _load(self, manifest: dict[str, Any]) -> None:
        self.canvas = Canvas(**manifest["canvas"])
        self._frames = {
            one["name"]: [
                Frame(
                    one["name"],
                    record,
                    **{**frame, "points": np.reshape(frame["points"], (LANDMARKS, 2))},
                )
                for record, frame in enumerate(one["frames"])
            ]
            for one in manifest["patients"]
        }

    def frames(self, patients: Iterable[str]) -> list[Frame]:
        return [frame for patient in patients for frame in self._frames[patient]]

    def pixels(self, frame: Frame) -> np.ndarray:
        """uint8 (size, size)."""
        flat = self.shards[frame.patient].read(self.folder, frame.record, "image", "u1")
        return flat.reshape(self.canvas.size, self.canvas.size)
