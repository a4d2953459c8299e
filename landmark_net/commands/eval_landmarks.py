from dataclasses import dataclass
from pathlib import Path

from data_tools.commands.flags import command
from data_tools.settings import Settings, required, setting


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    ckpt: tuple[Path, ...] = required(
        "Run folders or `pretrained`, separated by commas or given one by one."
    )
    data: Path | None = setting(None, "Records to score; unset, the first run's own.")
    output: Path | None = setting(
        None,
        "Folder for the report; unset, in the first run, or here for `pretrained`.",
    )
    split: str = setting(
        "test",
        "The run's patients to score, or the frames of its training patients that it has not seen.",
        choices=("test", "validation", "other_frames"),
    )


@command
def main(options: Options) -> None:
    """Prints Table 1 of Tuysuzoglu et al. 2018, with a column for each run.

    eval_landmarks --ckpt=runs/landmarks
    """
    from landmark_net.detection.inference import LandmarkDetector
    from landmark_net.evaluation import evaluate
    from landmark_net.held_out import held_out

    detectors = [LandmarkDetector(folder) for folder in options.ckpt]
    run = detectors[0].run
    records = run.records(options.data)
    output = options.output or run.evaluation_folder
    table = evaluate(detectors, records, held_out(detectors, records, options.split), output)
    print(f"{table}\n\nThe report and overlays are in {output}.")
