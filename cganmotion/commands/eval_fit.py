from dataclasses import dataclass
from pathlib import Path

from data_tools.commands.flags import command, import_tensorflow_quietly
from data_tools.settings import Settings, required, seed_setting, setting


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    ckpt: tuple[Path, ...] = required("Motion runs, such as one a fold. Their patients are pooled.")
    glands: Path = required("A folder a patient, each with gland.*, as convert_motion read it.")
    data: Path | None = setting(None, "Records to score; unset, each run's own.")
    output: Path | None = setting(None, "Folder for the report; unset, inside the first run.")
    split: str = setting("test", "The runs' patients to score.", choices=("test", "validation"))
    simulations: int = setting(10, "Simulations for each patient.", within=(1, 10**5))
    seed: int = seed_setting()


@command
def main(options: Options) -> None:
    """Measures fit_motion's target error on held-out simulations, beside rigid registration."""
    import_tensorflow_quietly()
    from cganmotion.evaluation import held_out
    from cganmotion.fit_evaluation import evaluate_fit, write_fit_report
    from cganmotion.loading import load_model
    from data_tools.motion_records import MotionRecords

    rows, synthetic = [], False
    for model in map(load_model, options.ckpt):
        records = MotionRecords(model.run.records_folder(options.data))
        patients = held_out(model, records, options.split)
        rows += evaluate_fit(
            model,
            records,
            patients,
            options.glands,
            simulations=options.simulations,
            seed=options.seed,
        )
        synthetic |= model.run.synthetic
    output = options.output or options.ckpt[0] / "fit_evaluation"
    print(f"{write_fit_report(rows, output, synthetic)}\n\nThe report is in {output}.")
