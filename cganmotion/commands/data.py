"""The `--data` flag of the commands that train motion models."""

from dataclasses import dataclass
from pathlib import Path

from data_tools.motion_records import MotionGrids, MotionRecords
from data_tools.settings import Settings, required, setting


@dataclass(frozen=True, kw_only=True)
class TrainingData(Settings):
    data: Path = required("Records from convert_motion, or `phantom` for generated ones.")
    run_dir: Path = required("Folder for the run. The same command resumes it.")
    phantom_fov_mm: float = setting(120.0, "With --data=phantom, the side of the cube.")
    phantom_field_mm: float = setting(5.0, "With --data=phantom, the spacing of the fields.")
    varied_phantoms: bool = setting(
        False, "With --data=phantom, train on 1,440 varied scans, and not on 24 plain ones."
    )

    @property
    def phantom_grids(self) -> MotionGrids:
        return MotionGrids(fov_mm=self.phantom_fov_mm, field_mm=self.phantom_field_mm)

    def records(self) -> MotionRecords:
        if str(self.data) != "phantom":
            return MotionRecords(self.data)
        from data_tools.phantoms.cohort import motion_records, varied_motion_records

        cohort = varied_motion_records if self.varied_phantoms else motion_records
        return cohort(self.phantom_grids)
