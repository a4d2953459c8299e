from dataclasses import dataclass
from pathlib import Path

from data_tools.commands.flags import command, import_tensorflow_quietly
from data_tools.settings import Settings, required, seed_setting, setting


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    ckpt: Path = required("A run folder from train_cgan or train_basis.")
    data: Path | None = setting(None, "Records to score; unset, the run's own.")
    output: Path | None = setting(None, "Folder for the report; unset, CKPT/evaluation.")
    split: str = setting("test", "The run's patients to score.", choices=("test", "validation"))
    patients: tuple[str, ...] = setting((), "Score only these patients.")
    samples: int = setting(10_000, "Samples for each patient.", within=(1, 10**7))
    swap_images: bool = setting(False, "Add a row in which each patient gets another's MR.")
    seed: int = seed_setting()


@command
def main(options: Options) -> None:
    """Scores a motion model's generalisability and specificity, beside two baselines."""
    import_tensorflow_quietly()
    from cganmotion.evaluation.scores import evaluate, held_out
    from cganmotion.loading import load_model
    from data_tools.motion_records import MotionRecords

    model = load_model(options.ckpt)
    records = MotionRecords(model.run.records_folder(options.data))
    output = options.output or model.run.folder / "evaluation"
    table = evaluate(
        model,
        records,
        held_out(model, records, options.split, options.patients),
        output,
        samples=options.samples,
        seed=options.seed,
        swap_images=options.swap_images,
    )
    print(f"{table}\n\nThe report and figures are in {output}.")
