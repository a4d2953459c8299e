"""python -m benchmarks.command_inputs FOLDER writes the phantoms that `commands` runs on."""

import shutil
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
from PIL import Image

from data_tools.geometry import Volume
from data_tools.markups import Markups, write_markups
from data_tools.phantoms.anatomy import Anatomy
from data_tools.phantoms.ultrasound import Examination
from data_tools.reporting.tables import write_csv
from data_tools.volumes import write_volume

_PATIENTS = 12
_LANDMARKS = np.array([[0.4, 0, 0.3], [-0.3, 0.3, -0.3]])  # In the gland's radii.


def write_pair(
    folder: Path, name: str, landmarks: np.ndarray, **sides: tuple[Volume, Volume]
) -> None:
    """In DeepReg's layout, from each side's image and gland."""
    for side, (image, gland) in sides.items():
        write_volume(folder / f"{side}_images/{name}.nii.gz", image)
        balls = np.linalg.norm(gland.grid.points()[..., None, :] - landmarks, axis=-1) < 3
        labels = np.concatenate([gland.array[..., None], balls], axis=-1).astype(np.uint8)
        (folder / f"{side}_labels").mkdir(exist_ok=True)
        nib.save(
            nib.Nifti1Image(labels, gland.grid.affine), folder / f"{side}_labels/{name}.nii.gz"
        )


def write_case(folder: Path, rng: np.random.Generator) -> None:
    anatomy = Anatomy(rng)
    anatomy.write(folder / "case", rng)
    shutil.copytree(folder / "case", folder / "one/case")
    write_markups(folder / "case/targets.mrk.json", Markups(["a"], anatomy.centre[None]), [""])
    examination = Examination(anatomy, rng, off_centre_mm=3)
    sweep, gland = examination.sweep(np.arange(-40, 40, 0.5), 160, 0.5)
    write_volume(folder / "case/sweep.nii.gz", sweep)
    write_volume(folder / "case/ultrasound_gland.nii.gz", gland)
    Image.fromarray(examination.frame(0, 640, 0.17)[80:560]).save(folder / "frame.png")


def main(folder: Path) -> None:
    rng, rows = np.random.default_rng(15), []
    write_case(folder, rng)
    for index in range(_PATIENTS):
        anatomy, name = Anatomy(rng), f"case{index}"
        if index < 6:
            anatomy.write(folder / "six" / name, rng)
        sweep = Examination(anatomy, rng, off_centre_mm=3).sweep(np.arange(-36, 37, 1.5), 96, 0.9)
        mr, landmarks = (anatomy.mr(rng), anatomy.masks()["gland"]), _LANDMARKS * anatomy.radii
        for count in (count for count in (2, _PATIENTS) if index < count):
            write_pair(
                folder / f"mrus{count}", name, anatomy.centre + landmarks, moving=mr, fixed=sweep
            )
        write_volume(folder / f"{name}_gland.nii.gz", sweep[1])
        image = f"mrus{_PATIENTS}/fixed_images/{name}.nii.gz"
        rows.append({"patient": name, "image": image, "mask": f"{name}_gland.nii.gz"})
    write_csv(folder / "all.csv", rows)
    write_csv(folder / "five.csv", [rows[0] | {"frame": frame} for frame in range(20, 29, 2)])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
