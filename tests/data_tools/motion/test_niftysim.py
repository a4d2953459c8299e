import shutil

import meshio
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_tools.errors import InputError
from data_tools.motion.mesh import HEX_CORNERS, Mesh, interpolation
from data_tools.motion.niftysim import FailedSimulation, read_displacements, read_model
from tests.helpers import NIFTYSIM


def read(folder):
    model = read_model(folder / "model.xml")
    return model, read_displacements(folder / "U.txt", model)


def check_against_niftysim(folder):
    model, displacements = read(folder)
    expected = np.loadtxt(folder / "expected_nodes.txt")
    np.testing.assert_allclose(model.mesh.nodes, expected, atol=1e-5 * np.abs(expected).max())
    np.testing.assert_array_equal(displacements.ravel(), np.loadtxt(folder / "U.txt")[:, -1])


def test_a_gmsh_mesh_is_rotated_scaled_and_translated():
    check_against_niftysim(NIFTYSIM / "affine_tets")


@pytest.mark.parametrize("name", ["hex_five_frames", "submodels"])
def test_niftysims_own_examples(outside_data, name):
    check_against_niftysim(outside_data / "formats" / "niftysim" / name)


def test_merged_submodels_point_to_export_mesh(outside_data):
    with pytest.raises(InputError, match="-export-mesh"):
        read(outside_data / "formats" / "niftysim" / "merged_submodels")


def test_a_vtk_mesh_takes_the_same_transforms(tmp_path):
    folder = shutil.copytree(NIFTYSIM / "affine_tets", tmp_path / "case")
    block = meshio.gmsh.read(folder / "block.msh")
    meshio.write(folder / "b.vtk", meshio.Mesh(block.points, {"tetra": block.cells_dict["tetra"]}))
    text = (folder / "model.xml").read_text()
    (folder / "model.xml").write_text(text.replace("MSH", "VTK").replace("block.msh", "b.vtk"))
    check_against_niftysim(folder)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("diverged", "all zero"), ("stops_early", "step 1,500 of 2,000"), ("no_frames", "no frame")],
)
def test_failed_runs_are_refused(name, cause):
    with pytest.raises(FailedSimulation, match=cause):
        read(NIFTYSIM / name)


@given(st.integers(0, 32_000))
def test_a_history_cut_anywhere_is_refused(tmp_path_factory, length):
    path = tmp_path_factory.mktemp("cut") / "U.txt"
    path.write_bytes((NIFTYSIM / "affine_tets" / "U.txt").read_bytes()[:length])
    with pytest.raises(InputError, match="U.txt.*truncated"):
        read_displacements(path, read_model(NIFTYSIM / "affine_tets" / "model.xml"))


def test_xml_entities_are_refused(tmp_path):
    (tmp_path / "model.xml").write_text('<!DOCTYPE m [<!ENTITY a "1">]><Model>&a;</Model>')
    with pytest.raises(InputError, match="Entities"):
        read_model(tmp_path / "model.xml")


@given(st.integers(0, 2**31))
def test_a_distorted_hexahedron_uses_its_own_shape_functions(seed):
    rng = np.random.default_rng(seed)
    nodes = 5 * HEX_CORNERS + rng.uniform(-1.5, 1.5, (8, 3))
    weights = np.prod(1 + rng.uniform(-1, 1, (10, 1, 3)) * HEX_CORNERS, axis=2) / 8
    points = np.vstack([weights @ nodes, 9 * nodes[6]])
    matrix, inside = interpolation(Mesh(nodes, np.arange(8)[None]), points)
    assert inside.tolist() == [True] * 10 + [False]
    np.testing.assert_allclose(matrix.toarray(), np.vstack([weights, np.eye(8)[6]]), atol=1e-6)
