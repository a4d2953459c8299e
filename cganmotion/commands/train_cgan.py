from dataclasses import dataclass
from pathlib import Path

from cganmotion.commands.data import TrainingData
from cganmotion.settings import GanSettings
from data_tools.commands.flags import command
from data_tools.settings import Execution, init_from_setting, setting
from data_tools.training.startup import import_tensorflow_quietly


@dataclass(frozen=True, kw_only=True)
class Options(TrainingData):
    member: int | None = setting(None, "Train only this member of the ensemble.", within=(0, 7))
    init_from: Path | None = init_from_setting()


@command
def main(options: Options, settings: GanSettings, execution: Execution) -> None:
    """Trains the ensemble of conditional GANs of Hu et al. 2017.

    train_cgan --flagfile=prostate.flags --data=records
    """
    import_tensorflow_quietly()
    from cganmotion.loading import cache_for_onnx
    from cganmotion.training import train_cgan

    run = train_cgan(
        options.records(),
        options.run_dir,
        settings,
        execution,
        options.member,
        init_from=options.init_from,
    )
    if options.member is None:
        cache_for_onnx(run)
    print(f"Finished. Next: eval_cgan --ckpt={run.folder}")
