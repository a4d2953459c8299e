from cganmotion.commands.data import TrainingData
from cganmotion.settings import BasisSettings
from data_tools.commands.flags import command, import_tensorflow_quietly
from data_tools.settings import Execution


@command
def main(options: TrainingData, settings: BasisSettings, execution: Execution) -> None:
    """Trains the image-conditioned basis model, which is not from the paper."""
    import_tensorflow_quietly()
    from cganmotion.basis_training import train_basis

    run = train_basis(options.records(), options.run_dir, settings, execution)
    print(f"Finished. Next: eval_cgan --ckpt={run.folder}")
