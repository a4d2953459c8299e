"""One phantom from outside the training cohorts, with everything that `fit_motion` needs."""

from pathlib import Path

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from data_tools.geometry import Grid, Volume
from data_tools.io.files import atomic_folder
from data_tools.markups import Markups, write_markups
from data_tools.phantoms.anatomy import UNSEEN_STREAM, Anatomy
from data_tools.phantoms.ultrasound import scan
from data_tools.volumes import write_volume

# In units of the gland's radii, from its centre.
_TARGETS = {"peripheral": (0.5, -0.4, -0.2), "anterior": (-0.3, 0.45, 0.25)}


def write_unseen(folder: Path, seed: int = 0) -> np.ndarray:
    """Writes the MR, masks, targets and sweep. Returns the targets' true places in the sweep."""
    rng = np.random.default_rng([UNSEEN_STREAM, seed])
    anatomy = Anatomy(rng)
    sweep = scan(anatomy, rng)
    rotation = Rotation.from_euler("xyz", rng.uniform(-4, 4, 3), degrees=True).as_matrix()
    to_scanner = from_matvec(rotation, rng.uniform(-80, 80, 3))
    targets = anatomy.centre + np.array(list(_TARGETS.values())) * anatomy.radii
    with atomic_folder(folder, replaces="phantom") as partial:
        anatomy.write(partial, rng)
        grid = Grid(sweep.image.grid.shape, to_scanner @ sweep.image.grid.affine)
        write_volume(partial / "sweep.nii.gz", Volume(sweep.image.array, grid))
        notes = ["Synthetic"] * len(targets)
        write_markups(partial / "targets.mrk.json", Markups(list(_TARGETS), targets), notes)
    return apply_affine(to_scanner, targets + sweep.field.at(targets))
