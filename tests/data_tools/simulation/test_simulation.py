import tarfile
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.newton import newton
from data_tools.commands.simulate_motion import main
from data_tools.geometry import Grid
from data_tools.motion.niftysim import read_displacements, read_model
from data_tools.simulation import loads
from data_tools.simulation.model_files import read_problem
from data_tools.simulation.pelvis import build_pelvis
from data_tools.simulation.settings import SimulationSettings
from data_tools.simulation.statics import NoSolution, Problem, solve
from data_tools.volumes import read_mask, write_volume
from tests.helpers import blob, ellipsoid, flags, oblique_grid, read_rows, refusal

GRID = oblique_grid()
GLAND = ellipsoid(GRID, GRID.centre, [20, 14, 16])
PELVIS = build_pelvis(GLAND, 400)


def options(root, gland=GLAND, **changes):
    write_volume(root / "in" / "case" / "mr.nii.gz", blob(GRID, GRID.centre))
    write_volume(root / "in" / "case" / "gland.nii.gz", gland)
    values = {"input": root / "in", "output": root / "out", "simulations": 2}
    return values | {"nodes": 400, "jobs": 1} | changes


def test_an_affine_boundary_gives_an_affine_interior():
    mesh, matrix = PELVIS.mesh, np.array([[0.1, 0.05, 0], [0, -0.08, 0.02], [0.03, 0, 0.04]])
    expected = (mesh.nodes - PELVIS.probe) @ matrix.T
    held = np.isin(mesh.nodes[:, 2], mesh.bounds()[:, 2])
    held[PELVIS.wall] = held[PELVIS.fixed] = True
    moduli = np.full(len(mesh.elements), 2000.0)
    found = solve(Problem(mesh, moduli, 10 * moduli, np.where(held[:, None], expected, np.nan)))
    np.testing.assert_allclose(found, expected, atol=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_the_solver_agrees_with_newtons_method_in_felupe(seed):
    result = loads.simulate(PELVIS, SimulationSettings(), np.random.default_rng(seed))
    assert np.abs(result.displacements).max() > 4
    np.testing.assert_allclose(result.displacements, newton(result.problem), atol=0.005)


def test_the_probe_lies_behind_the_gland_and_pushes_as_asked():
    assert PELVIS.probe == pytest.approx(GRID.centre - [0, 14 + 3 + 11, 0], abs=1.5)
    names = ("shift_right_mm", "shift_superior_mm", "tilt_right_deg", "tilt_anterior_deg")
    still = SimulationSettings(**dict.fromkeys(names, (0, 0)), balloon_mm=(0, 0))
    result = loads.simulate(
        PELVIS, replace(still, shift_anterior_mm=(4, 4)), np.random.default_rng()
    )
    assert np.abs(result.displacements[PELVIS.wall] - [0, 4, 0]).max() < 1e-9
    assert 1 < result.displacements[PELVIS.mesh.elements[PELVIS.in_gland], 1].mean() < 4


def test_probe_balloon_and_tissue_all_vary_between_simulations():
    rng = np.random.default_rng(0)
    one, other = (loads.simulate(PELVIS, SimulationSettings(), rng) for _ in range(2))
    assert {name for name in one.parameters if one.parameters[name] == other.parameters[name]} <= {
        "redraws"
    }
    for result in (one, other):
        drawn, wall = result.parameters, result.displacements[PELVIS.wall]
        moduli = {drawn["gland_shear_pa"], drawn["tissue_shear_pa"]}
        assert set(result.problem.shear_pa) == moduli
        assert wall[:, 2] == pytest.approx(drawn["shift_superior_mm"])
        level = np.abs(PELVIS.mesh.nodes[PELVIS.wall, 2] - PELVIS.probe[2])
        ring = wall[level < level.min() + 1e-6]
        assert np.ptp(ring[:, 1]) / 2 == pytest.approx(drawn["balloon_mm"], abs=0.6)


def test_an_impossible_load_is_redrawn_and_counted():
    settings, rng = SimulationSettings(shift_anterior_mm=(-45, 0)), np.random.default_rng(3)
    results = [loads.simulate(PELVIS, settings, rng) for _ in range(4)]
    assert sum(result.parameters["redraws"] for result in results) > 0
    with pytest.raises(NoSolution):
        solve(replace(results[0].problem, prescribed=50 * results[0].problem.prescribed))


def test_output_is_a_niftysim_model_of_its_own_result_and_resumes(tmp_path, capsys):
    assert main(flags(**options(tmp_path))) == 0
    folder = tmp_path / "out" / "case"
    written = read_displacements(folder / "sim001_U.txt", read_model(folder / "sim001.xml"))
    np.testing.assert_allclose(
        solve(read_problem(folder / "sim001.xml")), 1000 * written, atol=0.01
    )

    kept, lost = (folder / "sim000_U.txt").stat().st_mtime_ns, (folder / "sim001_U.txt").read_text()
    (folder / "sim001_U.txt").unlink()
    assert main(flags(**options(tmp_path, simulations=3, jobs=2))) == 0
    assert (folder / "sim000_U.txt").stat().st_mtime_ns == kept
    again = np.loadtxt(folder / "sim001_U.txt")
    np.testing.assert_allclose(again, np.array(lost.split(), float), atol=1e-8)
    assert len(read_rows(folder / "parameters.csv")) == 3
    assert "another --seed" in refusal(main, capsys, **options(tmp_path, seed=1))


@pytest.mark.parametrize(("offset", "cause"), [(0, "is empty"), (200, "lies in its MR")])
def test_an_empty_or_misplaced_mask_is_refused(tmp_path, capsys, offset, cause):
    mask = ellipsoid(Grid.cube(GRID.centre + offset, 20, 2.0), GRID.centre + 200, 15)
    assert cause in refusal(main, capsys, **options(tmp_path, mask))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("case", ["case00", "case01", "case02"])
def test_the_solver_agrees_with_niftysim(outside_data, tmp_path, case):
    with tarfile.open(outside_data / "data" / "prostate_motion" / f"{case}.tar.xz") as archive:
        for name in ("model.xml", "sim000_U.txt"):
            (tmp_path / name).write_bytes(archive.extractfile(f"{case}/{name}").read())
    expected = 1000 * np.loadtxt(tmp_path / "sim000_U.txt").reshape(-1, 3)
    errors = solve(read_problem(tmp_path / "model.xml")) - expected
    assert np.sqrt(np.square(errors).sum(axis=1).mean()) <= 0.25


def test_every_real_gland_is_meshed_and_solved(outside_data):
    paths = sorted((outside_data / "data" / "gland_masks").iterdir())
    assert len(paths) == 32
    for seed, path in enumerate(paths):
        pelvis = build_pelvis(read_mask(path, "all"), 600)
        result = loads.simulate(pelvis, SimulationSettings(), np.random.default_rng(seed))
        moved = np.linalg.norm(result.displacements[pelvis.mesh.elements[pelvis.in_gland]], axis=-1)
        assert 0.2 < moved.mean() < 12, path
