import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_tools.errors import InputError
from data_tools.geometry import Grid, Volume
from data_tools.glands import joined_gland, mended_mask, with_round_ends
from data_tools.ultrasound.contours import landmarks_of_mask
from tests.helpers import ellipsoid, oblique_grid

GRID = oblique_grid(shape=(70, 44, 60), spacing=(0.9, 1.5, 1.1))
GLAND = ellipsoid(GRID, GRID.centre, [24, 18, 21]).array > 0


def mended(array):
    return mended_mask(Volume(array, GRID), "m").array > 0


def dice(one, other):
    return 2 * (one & other).sum() / (one.sum() + other.sum())


def slices_of(axis):
    return np.flatnonzero(np.moveaxis(GLAND, axis, 0).any(axis=(1, 2)))


@given(st.integers(0, 2), st.floats(0, 1), st.integers(1, 3))
def test_unpainted_slices_are_bridged_wherever_they_lie(axis, place, count):
    inner = slices_of(axis)[2 : -count - 1]
    first, array = inner[round(place * (len(inner) - 1))], GLAND.copy()
    np.moveaxis(array, axis, 0)[first : first + count] = False
    assert dice(mended(array), GLAND) > 0.995


@given(st.integers(0, 2), st.integers(2, 7))
def test_every_nth_slice_is_enough(axis, step):
    array, painted = np.zeros_like(GLAND), slices_of(axis)[step // 2 :: step]
    np.moveaxis(array, axis, 0)[painted] = np.moveaxis(GLAND, axis, 0)[painted]
    whole = with_round_ends(joined_gland(Volume(array, GRID))).mask
    assert dice(whole.at(GRID.points(), outside=0.0) > 0.5, GLAND) > 0.965


def test_specks_are_left_out_with_a_word_also_in_line_with_a_gap(caplog):
    array = GLAND.copy()
    array[:, :, 30] = False
    array[2, 2, 30] = array[35, 22, 58] = array[66:69, 40:42, 3:5] = True
    found = mended(array)
    assert dice(found, GLAND) > 0.998 and not found[2, 2, 30] and not found[..., 52:].any()
    assert "left out 3 specks" in caplog.text and "1 unpainted slices" in caplog.text


def test_zones_with_a_seam_between_them_are_one_gland():
    seam = np.abs((GRID.points() - GRID.centre) @ [0.6, 0.6, 0.5] - 5) < 1.4
    assert dice(mended(GLAND & ~seam), GLAND) > 0.99


def test_a_large_part_that_lies_apart_is_neither_dropped_nor_taken():
    grid = Grid.cube(0, 90, 1.0)
    array = ellipsoid(grid, -15, 20).array | ellipsoid(grid, 20, 10).array
    with pytest.raises(InputError, match="separate parts, of 33.* and 4"):
        joined_gland(Volume(array, grid))


@given(st.integers(0, 2), st.sampled_from([-1, 1]), st.integers(4, 9))
def test_a_flat_end_is_continued_to_its_tip_and_doubted(axis, side, count):
    array = GLAND.copy()
    np.moveaxis(array, axis, 0)[slices_of(axis)[::side][:count]] = False
    whole = with_round_ends(joined_gland(Volume(array, GRID)))
    assert dice(whole.mask.at(GRID.points(), outside=0.0) > 0.5, GLAND) > 0.99
    doubt = whole.doubt.at(GRID.points(), outside=0.0)
    assert doubt[array].max() < 1e-3 and doubt.max() > (count - 2.1) * GRID.spacing[axis]


def test_a_frames_mask_with_an_unpainted_line_keeps_both_parts():
    whole = GLAND[:, :, 30]
    split = whole & (np.arange(70) != 42)[:, None]
    np.testing.assert_allclose(landmarks_of_mask(split), landmarks_of_mask(whole), atol=1)
