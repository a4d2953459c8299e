from dataclasses import dataclass
from pathlib import Path

from cganmotion.commands.data import TrainingData
from cganmotion.settings import BasisSettings
from data_tools.commands.flags import command
from data_tools.settings import Execution, init_from_setting
from data_tools.training.startup import import_tensorflow_quietly


@dataclass(frozen=True, kw_only=True)
class Options(TrainingData):
    init_from: Path | None = init_from_setting()


@command
def main(options: Options, settings: BasisSettings, execution: Execution) -> None:
    """Trains the image-conditioned basis model, which is not from the paper.

    train_basis --data=records --run_dir=runs/basis
    """
    import_tensorflow_quietly()
    from cganmotion.extensions.basis_training import train_basis
    from cganmotion.loading import cache_for_onnx

    run = train_basis(
        options.records(), options.run_dir, settings, execution, init_from=options.init_from
    )
    cache_for_onnx(run)
    print(f"Finished. Next: eval_cgan --ckpt={run.folder}")
