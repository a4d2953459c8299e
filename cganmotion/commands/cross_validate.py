from cganmotion.commands.data import TrainingData
from cganmotion.settings import Experiment, GanSettings
from data_tools.commands.flags import command
from data_tools.settings import Execution
from data_tools.training.startup import import_tensorflow_quietly


@command
def main(
    options: TrainingData, experiment: Experiment, gan: GanSettings, execution: Execution
) -> None:
    """Compares motion models over folds of patients. It takes train_cgan's flag files.

    cross_validate --flagfile=prostate.flags --data=records --run_dir=runs/experiment
    """
    import_tensorflow_quietly()
    from cganmotion.cross_validation import REPORT, cross_validate

    tables = cross_validate(options.records(), options.run_dir, gan, experiment, execution)
    print(f"{tables}\n\nThe report and box plots are in {options.run_dir / REPORT}.")
