"""T2 scans as varied as a clinic's: in coil, contrast, resolution, angle and centring."""

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from data_tools.geometry import Grid, Volume
from data_tools.phantoms.anatomy import Anatomy, ellipsoid
from data_tools.phantoms.noise import Noise, Waves, texture


class ScannedPelvis:
    """An anatomy that is bent out of its formula. Half have an endorectal coil in the rectum."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.anatomy = anatomy = Anatomy(rng)
        self.has_coil = rng.random() < 0.5
        rectum_mm = rng.uniform(16, 25) if self.has_coil else 7 + 18 * rng.random() ** 2
        anatomy.rectum_centre[1] -= rectum_mm - anatomy.rectum_mm
        anatomy.rectum_mm = rectum_mm
        # A balloon straightens the rectum. Without one, it curves back above and below the gland.
        self.curve = rng.uniform(0, 0.002 if self.has_coil else 0.012)
        self.lean, self.waves = rng.uniform(-0.3, 0.2), Waves(rng, 0.012)

    def unbent(self, points: np.ndarray) -> np.ndarray:
        height = points[..., 2] - self.anatomy.centre[2]
        moved = points + self.waves(points)
        moved[..., 1] += self.curve * height**2 - self.lean * height
        return moved.astype(np.float32)

    def gland(self) -> Volume:
        grid = Grid.cube(self.anatomy.centre, 64, 1.75)
        return Volume(self.anatomy.gland(self.unbent(grid.points())) < 1, grid)

    def scan(self, rng: np.random.Generator) -> Volume:
        """Each call is another scanner's, with other signals from every tissue."""
        grid = self._grid(rng)
        points = self.unbent(grid.points())
        image = self._surroundings(points, rng)
        self._paint_gland(image, points, rng)
        self._paint_rectum(image, points, rng)
        image *= np.exp(rng.uniform(0, 0.25) * texture(rng, grid.shape, (14, 14, 7)))
        image *= self._coil_gain(points, rng) if self.has_coil else 1
        image = ndimage.gaussian_filter(image.clip(0), rng.uniform(0.3, 0.8))
        noise = rng.normal(0, rng.uniform(0.01, 0.12) * np.median(image), (2, *grid.shape))
        return Volume(np.hypot(image + noise[0], noise[1]) ** rng.uniform(0.8, 1.3), grid)

    def _grid(self, rng: np.random.Generator) -> Grid:
        spacing = np.array([*[rng.uniform(1.4, 2)] * 2, rng.uniform(2.2, 4.2)])
        shape = np.ceil([100, 100, rng.uniform(55, 100)] / spacing).astype(int)
        angles = rng.uniform(-1, 1, 3) * [20, 4, 4] * (rng.random() < 0.4)
        axes = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * spacing
        centre = self.anatomy.centre - rng.normal([0, 1, -1], [3, 7, 6]).clip(-18, 18)
        return Grid(tuple(shape), from_matvec(axes, centre - axes @ (shape - 1) / 2))

    def _surroundings(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Fat, with the pelvic floor, bones and bladder. Its signal is about 1 in urine."""
        anatomy = self.anatomy
        width, _, length = anatomy.radii
        x, y, z = np.moveaxis(points - anatomy.centre.astype(np.float32), -1, 0)
        image = rng.uniform(0.35, 1.1) * _mottled(points, rng, 0.25)
        muscle = rng.uniform(0.06, 0.3) * _mottled(points, rng, 0.3)
        # The levator ani is a funnel that closes below the apex.
        funnel = width * rng.uniform(0.7, 1.1) + rng.uniform(0.3, 0.8) * (z + length / 2)
        floor = (np.abs(np.abs(x) - funnel.clip(8)) < rng.uniform(2, 7)) & (z < rng.uniform(-8, 15))
        wall = max(width + 3, rng.uniform(26, 42)) + rng.uniform(0, 0.4) * (z - y.clip(0))
        obturator = (np.abs(x) > wall) & (y > -rng.uniform(20, 45))
        sphincter = ellipsoid(points, anatomy.centre - [0, 0, length], rng.uniform(6, 14, 3)) < 1
        image = np.where(floor | obturator | sphincter, muscle, image)
        # Vessels, bowel, the seminal vesicles and the bulb are all just clutter here.
        for _ in range(rng.integers(3, 12)):
            place = anatomy.centre + rng.uniform(-45, 45, 3)
            image[ellipsoid(points, place, rng.uniform(3, 16, 3)) < 1] = rng.uniform(0.05, 1)
        bone, bladder = anatomy.bone(points), anatomy.bladder(points)
        image[bone < 1.2] = rng.uniform(0.03, 0.15)
        image[bone < 0.9] = rng.uniform(0.08, 0.7)
        image[bladder < rng.uniform(1.04, 1.25)] = rng.uniform(0.15, 0.35)
        image[bladder < 1] = rng.uniform(0.6, 1.3)
        return image

    def _paint_gland(self, image: np.ndarray, points: np.ndarray, rng: np.random.Generator) -> None:
        level = self.anatomy.gland(points)
        central = self.anatomy.transition_zone(points) < rng.uniform(0.8, 1.5)
        zones = np.where(central, rng.uniform(0.25, 0.6), rng.uniform(0.3, 1))
        image[level < rng.uniform(1, 1.08)] = rng.uniform(0.15, 0.4)
        image[level < 1] = (zones * _mottled(points, rng, 0.35))[level < 1]

    def _paint_rectum(
        self, image: np.ndarray, points: np.ndarray, rng: np.random.Generator
    ) -> None:
        radius, level = self.anatomy.rectum_mm, self.anatomy.rectum(points)
        image[level < 1 + rng.uniform(1, 4) / radius] = rng.uniform(0.12, 0.35)
        filling = 0.02 if rng.random() < 0.5 else rng.uniform(0.1, 1 if self.has_coil else 0.55)
        image[level < 1] = (filling * _mottled(points, rng, 0.5))[level < 1]
        # The coil's shaft, or a little gas.
        image[level < rng.uniform(0.1, 0.4)] = 0.02

    def _coil_gain(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Greatest beside its two wires, at the front of the balloon. Scanners undo some of it."""
        anatomy, angle = self.anatomy, rng.uniform(0.6, 1.2)
        x, y, z = np.moveaxis(points - anatomy.rectum_centre.astype(np.float32), -1, 0)
        wire = anatomy.rectum_mm * np.array([np.sin(angle), np.cos(angle)])
        beyond = (np.abs(z - rng.uniform(-12, 12)) - rng.uniform(20, 40)).clip(0)
        distance = np.sqrt((np.abs(x) - wire[0]) ** 2 + (y - wire[1]) ** 2 + beyond**2)
        return (1 + distance / rng.uniform(3, 15)) ** -rng.uniform(0.1, 1.6)


def _mottled(points: np.ndarray, rng: np.random.Generator, most: float) -> np.ndarray:
    noise = Noise(rng, tuple(rng.uniform(3, 14, 3)))(*np.moveaxis(points, -1, 0))
    return 1 + rng.uniform(0.2, 1) * most * noise
