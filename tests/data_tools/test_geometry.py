import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from data_tools.geometry import Grid, Volume, jacobian_determinants, origins, warp, without_holes
from tests.helpers import blob, oblique_grid

seeds = st.integers(0, 2**31)


@given(seeds)
def test_a_linear_function_is_read_exactly_between_oblique_voxels(seed):
    rng, grid = np.random.default_rng(seed), oblique_grid(shape=(7, 5, 6))
    slope, points = rng.normal(size=(3, 3)), grid.to_mm(rng.uniform(0, 4, (20, 3)))
    np.testing.assert_allclose(Volume(grid.points() @ slope, grid).at(points), points @ slope)


@given(seeds)
def test_origins_inverts_a_large_stretch(seed):
    rng, grid = np.random.default_rng(seed), Grid.cube([0, 0, 0], 9, 10.0)
    stretch, points = rng.uniform(-0.5, 1.5, 3), rng.uniform(-10, 10, (30, 3))
    found = origins(Volume(grid.points() * stretch, grid), points * (1 + stretch))
    np.testing.assert_allclose(found, points, atol=0.005)


def test_warping_uses_the_inverse_and_not_the_negative():
    grid = Grid.cube([0, 0, 0], 41, 1.5)
    warped = warp(blob(grid, [12, 0, 0], 3.0), Volume(0.5 * grid.points(), grid))
    peak = grid.to_mm(np.unravel_index(warped.array.argmax(), grid.shape))
    np.testing.assert_allclose(peak, [18, 0, 0])


@given(seeds)
def test_jacobian_of_an_affine_field(seed):
    matrix = np.random.default_rng(seed).normal(size=(3, 3))
    field = Grid.cube([1, 2, 3], 4, 5.0).points() @ matrix.T
    found = jacobian_determinants(field[None], 5.0)
    np.testing.assert_allclose(found, np.linalg.det(np.eye(3) + matrix), atol=1e-9)


def test_a_fine_image_is_warped_as_if_each_voxel_were_inverted():
    cube, grid = Grid.cube([0, 0, 0], 8, 5.0), oblique_grid([0, 0, 0], (41, 30, 9), (0.4, 0.6, 2.5))
    field, image = (
        Volume(2 * np.sin(cube.points()[..., ::-1] / 9), cube),
        blob(grid, [1, 2, 0], 2.0),
    )
    exact = image.at(origins(field, grid.points()), outside=0.0)
    np.testing.assert_allclose(warp(image, field).array, exact, atol=1)


@given(seeds, st.sampled_from([(15, 12), (9, 8, 7)]))
def test_holes_are_filled_as_scipy_fills_them(seed, shape):
    mask = np.random.default_rng(seed).random(shape) < 0.7
    np.testing.assert_array_equal(without_holes(mask), ndimage.binary_fill_holes(mask))
    by_slice = [ndimage.binary_fill_holes(one) for one in np.moveaxis(np.atleast_3d(mask), 1, 0)]
    np.testing.assert_array_equal(without_holes(np.atleast_3d(mask), 1), np.stack(by_slice, 1))
