"""How brightly each tissue of one phantom echoes, and how much it shades what lies behind.

Every contrast is drawn at random, and often with either sign, so that a detector cannot lean on
any one of them.
"""

import numpy as np

from data_tools.phantoms.anatomy import Anatomy, ellipsoid
from data_tools.phantoms.noise import Noise

_STONE, _CYST, _LESION = range(3)


def inside(level: np.ndarray, softness: float) -> np.ndarray:
    """1 where a level is well under 1, and 0 where it is well over."""
    return (0.5 + (1 - level) / (2 * softness)).clip(0, 1)


def band(distance: np.ndarray, width: float) -> np.ndarray:
    """A smooth ridge of height 1 along zero, with a standard deviation of about `width`."""
    return np.square(1 - np.minimum(np.square(distance / (2.4 * width)), 1))


class Tissue:
    def __init__(self, anatomy: Anatomy, rng: np.random.Generator) -> None:
        self.anatomy, self.seed = anatomy, rng.integers(2**62)

    def at(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Grey level, and loss of signal per mm, at undeformed float32 points (..., 3)."""
        # Drawing the same numbers for each frame keeps one patient the same along a sweep.
        view = _View(self.anatomy, points, np.random.default_rng(self.seed))
        view.paint_fat()
        view.paint_muscles()
        view.paint_bone()
        view.paint_vesicles()
        view.paint_bladder()
        view.paint_gland()
        view.paint_urethra()
        view.paint_inclusions()
        return view.grey, view.loss


class _View:
    """The points of one frame, onto which organs are painted in turn."""

    def __init__(self, anatomy: Anatomy, points: np.ndarray, rng: np.random.Generator) -> None:
        self.anatomy, self.points, self.rng = anatomy, points, rng
        self.x, self.y, self.z = (
            points[..., axis] - centre for axis, centre in enumerate(anatomy.centre.tolist())
        )
        self.width, self.back, self.length = anatomy.radii.tolist()
        self.local = anatomy.local(points)
        self.gland = anatomy.gland(points, self.local)
        self.coarse, self.medium, self.fine = (
            Noise(rng, (width, width, 1.5 * width))(self.x, self.y, self.z)
            for width in rng.uniform([12, 4, 1.8], [24, 9, 3.5])
        )
        self.fat = rng.uniform(0.35, 0.8)
        self.grey, self.loss = np.full_like(self.x, self.fat), np.zeros_like(self.x)

    def paint(self, cover: np.ndarray, grey: np.ndarray | float) -> None:
        self.grey += cover * (grey - self.grey)

    def sometimes(self, chance: float, low: float, high: float) -> float:
        return self.rng.uniform(low, high) * (self.rng.random() < chance)

    def paint_fat(self) -> None:
        """Fascia lies in sheets round the gland, with dark veins between them in front."""
        rng, x, y = self.rng, self.x, self.y
        lifted = y + rng.uniform(0, 1.5) * self.back
        radius = np.sqrt(x * x * rng.uniform(0.5, 1.1) + lifted * lifted) + self.coarse
        along = rng.uniform(8, 25)
        self.sheets = Noise(rng, (along, rng.uniform(1.3, 4), 12))(x, radius, self.z)
        self.grey += rng.uniform(0.02, 0.13) * self.sheets * (1 + 0.4 * self.coarse)
        self.grey += rng.uniform(0.02, 0.1) * self.coarse - rng.uniform(0, 0.07) * self.medium
        veins = band(self.gland - rng.uniform(1.15, 1.5), rng.uniform(0.06, 0.18))
        veins *= (self.local[1] + rng.uniform(-0.3, 0.8)).clip(0, 1) * (self.medium + 0.5).clip(
            0, 1
        )
        self.paint(self.sometimes(0.6, 0.3, 1) * veins, rng.uniform(0.05, 0.3))

    def paint_muscles(self) -> None:
        """The levator ani is a funnel that closes round the apex, and can pass for a gland."""
        rng = self.rng
        inner = (self.z / self.length + rng.uniform(0.8, 1.3)).clip(0, 3)
        inner = rng.uniform(6, 14) + rng.uniform(0.7, 1.1) * self.width * inner
        flare = rng.uniform(-0.35, 0.25) * self.y - rng.uniform(0, 0.012) * self.y * self.y
        beyond = np.abs(self.x) - inner - flare + 1.5 * self.coarse
        thickness = rng.uniform(5, 16)
        muscle = inside(np.abs(2 * beyond / thickness - 1), rng.uniform(0.15, 0.6))
        fibres = Noise(rng, (rng.uniform(1.5, 3), 14, 12))(beyond, self.y, self.z)
        outer = (beyond - thickness).clip(0, 4) / 4 * (0.6 - self.y / 20).clip(0, 1)
        self.paint(self.sometimes(0.7, 0.3, 1) * outer, rng.uniform(0.5, 0.9) + 0.13 * fibres)
        self.paint(self.sometimes(0.9, 0.4, 1) * muscle, rng.uniform(0.05, 0.35) + 0.05 * fibres)

    def paint_bone(self) -> None:
        """The pubic arch, whose two rami sweep back on either side."""
        rng, anatomy = self.rng, self.anatomy
        front = anatomy.front_mm + anatomy.pubis_gap_mm
        front = front + rng.uniform(0.1, 0.6) * self.z.clip(-30, 0)
        front += rng.uniform(0, 0.05) * np.square(self.z.clip(0, 40))
        beyond = self.y - front + rng.uniform(0.2, 0.9) * np.abs(self.x) + self.coarse
        clear = self.sometimes(0.8, 0.5, 1) * (5 * (self.gland - 1.15)).clip(0, 1)
        clear *= (self.y / 10 + 0.5).clip(0, 1)
        self.grey += rng.uniform(0, 0.45) * clear * band(beyond, 1.2) * (1 + 0.4 * self.medium)
        self.loss += rng.uniform(0.05, 0.6) * clear * beyond.clip(0, 1)

    def paint_vesicles(self) -> None:
        rng, rise = self.rng, self.z - self.rng.uniform(0.2, 0.8) * self.length
        across = (np.abs(self.x) - rng.uniform(8, 15) - rng.uniform(0, 0.6) * rise) / rng.uniform(
            9, 18
        )
        middle = -rng.uniform(0.65, 1.1) * self.back + rng.uniform(-0.012, 0.008) * self.x * self.x
        up = (self.y - middle) / rng.uniform(3, 7)
        level = np.sqrt(across * across + up * up + np.square(rise / 16 - 0.7)) + 0.1 * self.medium
        self.grey += rng.uniform(0, 0.25) * band(level - 1.2, 0.2)
        self.paint(inside(level, 0.15), rng.uniform(0.1, 0.45) + 0.06 * self.fine)

    def paint_bladder(self) -> None:
        rng = self.rng
        level = self.anatomy.bladder(self.points) + 0.025 * self.coarse
        wall, shown = rng.uniform(0.06, 0.2), self.sometimes(0.9, 0.9, 1)
        self.grey += shown * rng.uniform(0, 0.3) * band(level - 1 - 1.5 * wall, 0.07)
        self.paint(shown * inside(level - wall, 0.04), rng.uniform(0.2, 0.6) + 0.06 * self.sheets)
        # The wall is draped over whatever part of the gland reaches into the bladder.
        draped = inside(self.gland - rng.uniform(0, 0.25) + 0.04 * self.medium, 0.06)
        urine = shown * inside(level, rng.uniform(0.02, 0.12)) * (1 - draped)
        self.paint(urine, rng.uniform(0, 0.12))
        self.loss *= 1 - urine
        self.urine = urine

    def paint_gland(self) -> None:
        rng, (x, y, z) = self.rng, self.local
        # The capsule is a bright or a dark line, which comes and goes.
        patchy = (rng.uniform(0.3, 1) + 0.45 * self.coarse + 0.2 * self.medium).clip(0, 1.3)
        patchy *= 1 - self.urine
        rim = band(self.gland - rng.uniform(1.06, 1.16), rng.uniform(0.04, 0.1))
        self.grey += self.sometimes(0.85, 0.05, 0.4) * patchy * rim

        peripheral = min(max(self.fat + rng.uniform(-0.32, 0.18), 0.2), 0.75)
        size = rng.uniform(0.45, 0.9)
        lobes = np.abs(x) - self.sometimes(0.5, 0.1, 0.3)
        zone = np.sqrt(lobes * lobes + np.square(y - 0.95 + size) + np.square(z - 0.15)) / size
        zone += 0.05 * self.coarse
        nodules = rng.uniform(0.01, 0.08) * self.medium + rng.uniform(0, 0.06) * self.fine
        grey = peripheral + rng.uniform(0, 0.04) * self.coarse + rng.uniform(0, 0.5) * nodules
        grey += inside(zone, 0.12) * (rng.uniform(-0.17, 0.07) + nodules)
        grey -= self.sometimes(0.6, 0, 0.18) * band(zone - 1, 0.07)
        # The fibromuscular front, and the capsule's own edge.
        grey *= 1 - self.sometimes(0.7, 0, 0.6) * band(x, 0.35) * (2 * y - 0.6).clip(0, 1)
        grey *= 1 - self.sometimes(0.6, 0, 0.5) * patchy * band(self.gland - 0.98, 0.035)
        cover = inside(self.gland, rng.uniform(0.02, 0.1))
        # In some glands the front fades into its surroundings, and only their shape gives it away.
        self.paint(cover * (1 - self.sometimes(0.3, 0, 0.8) * (1.5 * y).clip(0, 1)), grey)
        self.loss += (
            self.sometimes(0.4, 0, 0.08) * band(self.gland - 1, 0.04) * np.abs(x).clip(0, 1)
        )

    def paint_urethra(self) -> None:
        """A dark cord, in its sphincter beyond the apex. It may hold a catheter."""
        rng, (x, y, z) = self.rng, self.local
        y = y - rng.uniform(-0.25, 0.35) - rng.uniform(0, 0.3) * z * z
        distance = np.sqrt(np.square(x * self.width) + np.square(y * self.back)) + 0.4 * self.medium
        sphincter = inside(distance / rng.uniform(4, 8), 0.3) * (-6 * (z + 0.85)).clip(0, 1)
        self.paint(rng.uniform(0.3, 1) * sphincter, rng.uniform(0.1, 0.45))
        cord = inside(distance / rng.uniform(1.5, 4), 0.5)
        self.grey *= 1 - self.sometimes(0.7, 0.1, 0.7) * cord
        self.grey += self.sometimes(0.3, 0.1, 0.7) * band(distance - 2.3, 0.6) * (self.fine > -0.5)
        self.loss += self.sometimes(0.5, 0, 0.4) * cord

    def paint_inclusions(self) -> None:
        rng, anatomy = self.rng, self.anatomy
        count = rng.integers(0, 16)
        kinds = rng.choice([_STONE, _CYST, _LESION], count, p=[0.5, 0.35, 0.15])
        centres = anatomy.centre + rng.uniform(-0.62, 0.62, (count, 3)) * anatomy.radii
        largest = np.array([[6, 1.8, 7], [3.5, 3.5, 4], [9, 7, 9]])[kinds]
        sizes, strengths = largest * rng.uniform(0.3, 1, (count, 1)), rng.random(count).tolist()
        low, high = self.points[..., 2].min(), self.points[..., 2].max()
        for kind, centre, radii, strength in zip(kinds, centres, sizes, strengths, strict=True):
            if not low - radii[2] < centre[2] < high + radii[2]:
                continue
            cover = inside(ellipsoid(self.points, centre, radii) + 0.15 * self.fine, 0.25)
            if kind == _STONE:
                self.paint(cover, 1.1)
                self.loss += 1.2 * strength**2 * cover
            else:
                self.grey *= 1 - (0.9 if kind == _CYST else 0.5 * strength) * cover
        specks = (self.fine - rng.uniform(1.8, 4)).clip(0, 0.5) * (self.gland < 0.8)
        self.grey += rng.uniform(-0.5, 1.2) * specks
