import io

import numpy as np
from PIL import Image

from data_tools.geometry import Grid
from data_tools.identity import KnownPatients, signature
from data_tools.motion_records import MotionGrids
from data_tools.phantoms.anatomy import Anatomy
from data_tools.phantoms.noise import texture
from tests.helpers import blob, oblique_grid


def test_a_name_is_known_in_any_case_and_with_any_zeros():
    seen = KnownPatients(("case007", "P 10"))
    assert all(map(seen.has_name, ["CASE7", "Case07", "p  010"]))
    assert not any(map(seen.has_name, ["case70", "P 1", "case"]))


def test_a_frame_is_known_again_as_a_jpeg_and_another_in_the_same_fan_is_not():
    y, x = np.indices((128, 128))
    fan = (np.hypot(x - 64, y - 128) < 110) & (np.abs(x - 64) < 128 - y)
    speckle = (texture(np.random.default_rng(seed), fan.shape, 1.5) for seed in range(6))
    first, *others = (np.uint8(fan * (120 + 20 * one).clip(0, 255)) for one in speckle)
    Image.fromarray(first // 2 + 9).save(saved := io.BytesIO(), "JPEG", quality=60)
    seen = KnownPatients(signatures=(signature(first),))
    assert seen.has_image("", np.asarray(Image.open(saved)))
    assert not any(seen.has_image("", other) for other in others)


def test_an_mr_is_known_again_after_resampling_but_smooth_shapes_are_nobodys():
    grids, rng = MotionGrids(fov_mm=80), np.random.default_rng(0)
    mr, other = (Anatomy(rng).mr(rng) for _ in "12")
    seen = KnownPatients(signatures=(signature(grids.prepare(mr).array),))
    assert seen.has_image("", grids.prepare(mr.resampled(Grid.cube(mr.grid.centre, 90, 1))).array)
    assert not seen.has_image("", grids.prepare(other).array)
    grid = oblique_grid()
    assert not signature(MotionGrids(fov_mm=40).prepare(blob(grid, grid.centre + 3)).array)
