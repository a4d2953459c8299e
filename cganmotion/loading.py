"""Opens either kind of motion run."""

from pathlib import Path

from cganmotion.basis.model import BasisModel
from cganmotion.gan.ensemble import Ensemble
from cganmotion.model import TrainedModel
from cganmotion.runs import BasisRun, GanRun, MotionRun
from data_tools.training.runs import open_run


def load_model(path: Path | str) -> TrainedModel:
    run: MotionRun = open_run(path, GanRun, BasisRun)
    run.announce()
    if isinstance(run, GanRun):
        return Ensemble(run)
    assert isinstance(run, BasisRun)
    return BasisModel(run)
