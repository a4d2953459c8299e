"""Opens either kind of motion run."""

from pathlib import Path

from cganmotion import basis, ensemble
from cganmotion.model import TrainedModel
from data_tools.runs import Run


def load_model(folder: Path | str) -> TrainedModel:
    run = Run.open(folder, ensemble.KIND, basis.KIND)
    run.announce()
    return ensemble.Ensemble(run) if run.kind == ensemble.KIND else basis.BasisModel(run)
