import shutil

import meshio
import nibabel as nib
import numpy as np
import pytest

from data_tools.errors import InputError, Problems
from data_tools.geometry import Grid, Volume
from data_tools.io.outputs import atomic_folder
from data_tools.motion.conversion import convert_motion
from data_tools.motion.niftysim import read_displacements, read_model
from data_tools.motion.patients import patient_folders
from data_tools.motion.sources import PatientSimulations, SourceSettings
from data_tools.motion_records import MotionGrids
from data_tools.simulation.pelvis import build_pelvis
from data_tools.volumes import DERIVED, write_volume
from tests.helpers import NIFTYSIM, blob, ellipsoid

BLOCK = read_model(NIFTYSIM / "affine_tets" / "model.xml")
MOVED = read_displacements(NIFTYSIM / "affine_tets" / "U.txt", BLOCK)
CUBE = Grid.cube(1000 * BLOCK.mesh.nodes.mean(axis=0), 6, 5.0)
SHIFT = np.broadcast_to(np.float32([2, -1, 1]), (6, 6, 6, 3))


def counted(folder, cube=CUBE, gland=None, **changes):
    settings = SourceSettings(**{"mesh_units": "m", "mesh_frame": "ras"} | changes)
    problems = Problems()
    found = dict(PatientSimulations(folder, cube, cube, settings, gland).fields(problems))
    problems.raise_if_any()
    return found


def export(path, displacements, elements=BLOCK.mesh.elements):
    data = {"displacements": displacements}
    meshio.write(path, meshio.Mesh(BLOCK.mesh.nodes, {"tetra": elements}, data))


def test_each_run_counts_once_and_all_else_is_named(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("data_tools.motion.sources.log.handlers", [caplog.handler])
    caplog.set_level("INFO", "data_tools.motion.sources")
    folder = shutil.copytree(NIFTYSIM / "affine_tets", tmp_path / "case")
    write_volume(folder / "again.nii.gz", Volume(counted(folder)["U.txt"], CUBE))
    export(folder / "other_run.vtk", -MOVED)
    export(folder / "other_run.vtu", -MOVED)
    left = BLOCK.mesh.nodes[BLOCK.mesh.elements, 0].mean(axis=1) < CUBE.centre[0] / 1000
    for number, side in enumerate((left, ~left)):
        export(folder / f"part{number}.vtk", 2 * MOVED, BLOCK.mesh.elements[side])
    nib.save(nib.Nifti1Image(300 + 100 * SHIFT, CUBE.affine), folder / "dwi.nii")
    write_volume(folder / "sample_0000.nii.gz", Volume(SHIFT, CUBE), DERIVED)
    with atomic_folder(folder / "records", "motion records") as partial:
        write_volume(partial / "preview/case_ddf.nii.gz", Volume(SHIFT, CUBE))
    (folder / "U (1).txt").touch()
    caplog.clear()
    assert sorted(counted(folder)) == ["U.txt", "other_run.vtk"]
    assert "case: counted 2 simulations (1 .vtk, 1 U.txt)" in caplog.text
    for name in ("again.nii.gz", "other_run.vtu", "part0.vtk", "dwi.nii", "case_ddf", "U (1).txt"):
        assert name in caplog.text


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        (CUBE.points() - CUBE.centre + 2, "8 times as large"),
        (30 * SHIFT, "up to 73.5 mm"),
        (SHIFT / 1000, "up to 0.00245 mm"),
        (np.random.default_rng(0).normal(0, 6, SHIFT.shape), "inside out"),
    ],
)
def test_what_tissue_cannot_do_is_refused(tmp_path, field, cause):
    write_volume(tmp_path / "sim.nii", Volume(field, CUBE))
    with pytest.raises(InputError, match=cause):
        counted(tmp_path)


def test_a_field_with_no_intent_needs_its_units(tmp_path):
    flipped = CUBE.affine @ [[-1, 0, 0, 5], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    nib.save(nib.Nifti1Image(SHIFT, flipped), tmp_path / "a.nii")
    with pytest.raises(InputError, match="voxel units"):
        counted(tmp_path, vector_frame="ras")
    np.testing.assert_allclose(
        counted(tmp_path, vector_units="voxels")["a.nii"], SHIFT * [-5, 5, 5]
    )
    np.testing.assert_allclose(
        counted(tmp_path, vector_units="mm", vector_frame="ras")["a.nii"], SHIFT
    )


def test_the_wrong_frame_is_found_even_where_the_mesh_still_covers_the_gland(tmp_path):
    cube = Grid.cube([0, 0, 0], 40, 2.0)
    gland = ellipsoid(cube, [0, 0, 0], [20, 14, 18])
    pelvis = build_pelvis(gland, 400)
    pushed = np.zeros(pelvis.mesh.nodes.shape)
    pushed[pelvis.wall, 1] = 1
    data, cells = {"displacements": pushed}, {"hexahedron": pelvis.mesh.elements}
    meshio.write(tmp_path / "a.vtk", meshio.Mesh(pelvis.mesh.nodes, cells, data))
    assert list(counted(tmp_path, cube, gland, mesh_units="mm")) == ["a.vtk"]
    with pytest.raises(InputError, match="it does with --mesh_frame=ras"):
        counted(tmp_path, cube, gland, mesh_units="mm", mesh_frame="lps")


def test_a_gland_mostly_outside_the_cube_is_an_error(tmp_path):
    grid = Grid.cube([0, 0, 0], 50, 2.0)
    write_volume(tmp_path / "in/mr.nii", blob(grid, grid.centre))
    write_volume(tmp_path / "in/gland.nii", ellipsoid(grid, [24, 0, 0], 12))
    with pytest.raises(InputError, match=r"Put its centre, 24.0 -?0.0 -?0.0, in .*centre.txt"):
        convert_motion(tmp_path / "in", tmp_path / "out", MotionGrids(fov_mm=40), SourceSettings())


def test_two_spellings_of_a_patients_folder_are_refused(tmp_path):
    for name in ("007", "7"):
        (tmp_path / name).mkdir()
    with pytest.raises(InputError, match="two spellings"):
        patient_folders(tmp_path, tmp_path / "out")
