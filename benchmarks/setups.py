"""The two sizes, as the shipped flag files define them, with records and runs made on demand."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.generated import write_frames, write_patients
from cganmotion import MotionGan
from cganmotion.commands.data import TrainingData
from cganmotion.gan.ensemble import Ensemble
from cganmotion.settings import GanSettings
from cganmotion.training import train_cgan
from data_tools.commands.flags import parse_flags
from data_tools.motion.conversion import convert_motion
from data_tools.motion.sources import SourceSettings
from data_tools.motion_records import MotionRecords
from data_tools.phantoms.anatomy import Anatomy
from data_tools.simulation.loads import simulate
from data_tools.simulation.pelvis import build_pelvis
from data_tools.simulation.settings import SimulationSettings
from data_tools.simulation.statics import Problem
from data_tools.ultrasound.canvas import Canvas
from data_tools.ultrasound.conversion import convert_ultrasound
from data_tools.ultrasound.records import UltrasoundRecords
from landmark_net.commands.train_landmarks import Options
from landmark_net.detection.inference import LandmarkDetector
from landmark_net.gan import LandmarkGan
from landmark_net.settings import LandmarkSettings
from landmark_net.training import train_landmarks


class Setup:
    def __init__(self, size: str, folder: Path) -> None:
        suffix, self.folder = "_cpu" if size == "cpu" else "", folder / size
        data, self.gan = parse_flags(
            [TrainingData, GanSettings], [f"--flagfile=prostate{suffix}.flags"]
        )
        frames, self.landmarks = parse_flags(
            [Options, LandmarkSettings], [f"--flagfile=landmarks{suffix}.flags"]
        )
        self.grids = data.phantom_grids
        self.canvas = Canvas(size=frames.phantom_size, spacing_mm=frames.phantom_spacing_mm)
        if size == "paper":  # The sides of a comparison are in memory together.
            self.landmarks = replace(self.landmarks, batch_size=2)

    def problems(self) -> list[Problem]:
        rng = np.random.default_rng(3)
        pelvis = build_pelvis(Anatomy(rng).masks()["gland"], 2000)
        return [simulate(pelvis, SimulationSettings(), rng).problem for _ in range(8)]

    def motion_records(self) -> MotionRecords:
        source, folder = self.folder / "patients", self.folder / "motion"
        if not folder.exists():
            write_patients(source, patients=4, simulations=32)
            convert_motion(
                source, folder, self.grids, SourceSettings(mesh_units="m", mesh_frame="ras")
            )
        return MotionRecords(folder)

    def ultrasound_records(self) -> UltrasoundRecords:
        folder = self.folder / "ultrasound"
        if not folder.exists():
            convert_ultrasound(write_frames(self.folder / "frames", 24, 4), folder, self.canvas)
        return UltrasoundRecords(folder)

    def dataset(self, gan: MotionGan | LandmarkGan) -> Any:
        if isinstance(gan, MotionGan):
            return gan.dataset(fields := self.motion_records(), fields.patients)
        return gan.dataset(frames := self.ultrasound_records(), frames.patients)

    def motion_model(self) -> Ensemble:
        settings = replace(self.gan, ensemble=False, folds=1, steps=1, shared_steps=0)
        return Ensemble(train_cgan(self.motion_records(), self.folder / "gan", settings))

    def landmark_model(self) -> LandmarkDetector:
        settings = replace(self.landmarks, steps=1)
        run = train_landmarks(self.ultrasound_records(), self.folder / "detector", settings)
        return LandmarkDetector(run.folder)
