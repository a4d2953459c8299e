from dataclasses import dataclass
from pathlib import Path

from data_tools.commands.flags import command
from data_tools.motion.sources import SourceSettings
from data_tools.motion_records import MotionGrids
from data_tools.settings import Settings, required


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    input: Path = required("One folder per patient, each with mr.* and its simulations.")
    output: Path = required("Folder for the records.")


@command
def main(options: Options, grids: MotionGrids, settings: SourceSettings) -> None:
    """Turns MR scans and NiftySim results into TFRecords.

    convert_motion --input=patients --output=records --mesh_units=m --mesh_frame=ras
    """
    from data_tools.motion.conversion import convert_motion

    records = convert_motion(options.input, options.output, grids, settings)
    fields = sum(map(records.count, records.patients))
    print(f"Wrote {fields:,} fields of {len(records.patients)} patients to {options.output}.")
    print(f"Check the alignment in {options.output / 'preview'}.")
