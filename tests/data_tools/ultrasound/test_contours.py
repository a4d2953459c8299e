import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from skimage.draw import polygon2mask

from data_tools.geometry import fill


@given(st.integers(0, 2**31), st.integers(3, 40))
def test_any_polygon_is_filled_as_scikit_image_fills_it(seed, corners):
    outline = np.random.default_rng(seed).uniform(-10, 50, (corners, 2))
    np.testing.assert_array_equal(fill(outline, (30, 40)), polygon2mask((30, 40), outline[:, ::-1]))


def test_pixels_on_the_edge_are_inside():
    mask = fill(np.array([[2, 1], [6, 1], [6, 4], [2, 4]]), (8, 8))
    assert mask[1:5, 2:7].all() and mask.sum() == 20
