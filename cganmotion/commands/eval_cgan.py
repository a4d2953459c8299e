from dataclasses import dataclass
from pathlib import Path

from cganmotion.settings import Scoring
from data_tools.commands.flags import command
from data_tools.settings import Settings, required, seed_setting, setting
from data_tools.training.startup import import_tensorflow_quietly


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    ckpt: Path = required("A run folder from train_cgan or train_basis, or `pretrained`.")
    data: Path | None = setting(None, "Records to score; unset, the run's own.")
    output: Path | None = setting(
        None, "Folder for the report; unset, CKPT/evaluation, or here for `pretrained`."
    )
    split: str = setting("test", "The run's patients to score.", choices=("test", "validation"))
    patients: tuple[str, ...] = setting((), "Score only these patients.")
    seed: int = seed_setting()


@command
def main(options: Options, scoring: Scoring) -> None:
    """Scores a motion model's generalisability and specificity, beside two baselines.

    eval_cgan --ckpt=runs/prostate
    """
    import_tensorflow_quietly()
    from cganmotion.evaluation.report import evaluate
    from cganmotion.evaluation.scores import held_out
    from cganmotion.loading import load_model
    from data_tools.motion_records import MotionRecords

    model = load_model(options.ckpt)
    records = MotionRecords(model.run.records_folder(options.data))
    output = options.output or model.run.evaluation_folder
    patients = held_out(model, records, options.split, options.patients)
    table = evaluate(model, records, patients, output, scoring, options.seed)
    print(f"{table}\n\nThe report and figures are in {output}.")
