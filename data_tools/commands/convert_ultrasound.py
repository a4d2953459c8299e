from dataclasses import dataclass
from pathlib import Path

from data_tools.commands.flags import command
from data_tools.settings import Settings, labels_setting, required, setting
from data_tools.ultrasound.canvas import Canvas


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    input: Path = required("A table of patient, image, spacing_mm, and x1..y6, markups or mask.")
    output: Path = required("Folder for the records.")
    skip_bad_rows: bool = setting(False, "Report bad rows and convert the rest.")
    labels: tuple[str, ...] = labels_setting()


@command
def main(options: Options, canvas: Canvas) -> None:
    """Turns annotated ultrasound frames into TFRecords.

    convert_ultrasound --input=frames.csv --output=records
    """
    from data_tools.ultrasound.conversion import convert_ultrasound

    records = convert_ultrasound(
        options.input, options.output, canvas, options.skip_bad_rows, options.labels
    )
    frames = len(records.frames(records.patients))
    who = "one patient" if len(records.patients) == 1 else f"{len(records.patients)} patients"
    print(f"Wrote {frames:,} frames of {who} to {options.output}.")
    print(f"Check the landmarks in {options.output / 'preview'}.")
