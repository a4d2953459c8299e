from dataclasses import dataclass, replace
from pathlib import Path

from data_tools.commands.flags import command
from data_tools.settings import Execution, Settings, init_from_setting, required, setting
from data_tools.training.startup import import_tensorflow_quietly
from landmark_net.settings import LandmarkSettings


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    data: Path = required("Records from convert_ultrasound, or `phantom` for generated ones.")
    run_dir: Path = required("Folder for the run. The same command resumes it.")
    init_from: Path | None = init_from_setting()
    phantom_size: int = setting(512, "With --data=phantom, the side of a frame in pixels.")
    phantom_spacing_mm: float = setting(0.169, "With --data=phantom, their spacing.")
    stored_phantoms: bool = setting(
        False, "With --data=phantom, train on 32 stored sweeps, and not on ever new frames."
    )


@command
def main(options: Options, settings: LandmarkSettings, execution: Execution) -> None:
    """Trains the landmark detector of Tuysuzoglu et al. 2018.

    train_landmarks --flagfile=landmarks.flags --data=records
    """
    import_tensorflow_quietly()
    from data_tools.ultrasound.canvas import Canvas
    from data_tools.ultrasound.records import UltrasoundRecords
    from landmark_net.detection.inference import LandmarkDetector
    from landmark_net.training import train_landmarks

    if str(options.data) == "phantom":
        from data_tools.phantoms.cohort import ultrasound_records

        canvas = Canvas(size=options.phantom_size, spacing_mm=options.phantom_spacing_mm)
        records = ultrasound_records(canvas, whole_sweeps=options.stored_phantoms)
        settings = settings if options.stored_phantoms else replace(settings, generated_share=1.0)
    else:
        records = UltrasoundRecords(options.data)
    run = train_landmarks(
        records, options.run_dir, settings, execution, init_from=options.init_from
    )
    LandmarkDetector(run)  # Makes its copy for ONNX Runtime, so that detection need not.
    print(f"Finished. Next: eval_landmarks --ckpt={run.folder}")
