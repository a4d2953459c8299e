"""`make bench-scale`: time and memory at a tenth of the papers' data, and at all of it.

It needs 16 GB of temporary disk space.
"""

import tempfile
from pathlib import Path

from benchmarks.commands import measure
from benchmarks.generated import write_frames, write_patients
from data_tools.io.files import write_json
from data_tools.reporting.tables import markdown_table

SIZES = {"tenth": (14, 480), "full": (143, 4799)}  # Patients of 512 fields, and frames.


def measure_all(folder: Path, patients: int, frames: int) -> dict[str, dict[str, float]]:
    write_patients(folder / "patients", patients, simulations=512)
    table = write_frames(folder / "frames", frames, per_patient=frames // 32)
    motion, ultrasound = folder / "motion", folder / "ultrasound"
    commands = {
        "convert_motion": f"--input={folder}/patients --output={motion} "
        "--mesh_units=m --mesh_frame=ras",
        "convert_ultrasound": f"--input={table} --output={ultrasound}",
        "train_cgan": f"--flagfile=prostate.flags --data={motion} --run_dir={folder}/gan "
        "--member=7 --steps=5",
        "train_landmarks": f"--flagfile=landmarks.flags --data={ultrasound} --run_dir={folder}/net "
        "--steps=3 --batch_size=2 --validation_share=0.03",
    }
    return {name: measure(name, *flags.split()) for name, flags in commands.items()}


def main() -> None:
    results = {}
    for size, counts in SIZES.items():
        with tempfile.TemporaryDirectory() as folder:
            results[size] = measure_all(Path(folder), *counts)
    write_json(Path("benchmarks/out/scale.json"), results)
    rows = [
        [name, *("{seconds:.0f} s, {gb:.2f} GB".format(**results[size][name]) for size in SIZES)]
        for name in results["full"]
    ]
    print(markdown_table(["Command", "A tenth", "Full size"], rows))


if __name__ == "__main__":
    main()
