"""A transrectal scanner with random settings: from tissue along its beams to a screen."""

import numpy as np
from scipy import ndimage

from data_tools.phantoms.noise import Noise
from data_tools.phantoms.tissue import band

_BEAMS, _SAMPLE_MM = 144, 0.7


class Scanner:
    def __init__(self, rng: np.random.Generator, reach_mm: float) -> None:
        """`reach_mm` is the depth of the gland's front, which an operator keeps in view."""
        self.half_fan = float(np.radians(rng.uniform(62, 110)))
        depth_mm = min(reach_mm + rng.uniform(6, 45), 85)
        self.angles = np.linspace(-self.half_fan, self.half_fan, _BEAMS, dtype="f4")[:, None]
        self.depths = np.arange(0, depth_mm, _SAMPLE_MM, dtype="f4")
        self.seed = rng.integers(2**62)

    def picture(
        self,
        grey: np.ndarray,
        loss: np.ndarray,
        angles: np.ndarray,
        depths: np.ndarray,
        height: float,
        pixel_mm: float,
    ) -> np.ndarray:
        """From values (beams, samples) to pixels from 0 to 1, at `angles` and `depths`."""
        rng = np.random.default_rng(self.seed)
        beams = self._echoes(grey, loss, height, rng)
        beam = (angles + self.half_fan) * ((_BEAMS - 1) / (2 * self.half_fan))
        indices = np.stack([beam, depths / _SAMPLE_MM])
        picture = ndimage.map_coordinates(beams, indices, order=1, prefilter=False)

        # Speckle is drawn out across the beam, and averages away within large pixels.
        grain = rng.uniform(0.35, 1.3)
        speckle = Noise(rng, (grain * rng.uniform(0.04, 0.11), grain, 0.5))(angles, depths, height)
        picture *= 1 + rng.uniform(0.05, 0.28) * min(1, 1.2 * grain / pixel_mm) * speckle
        # Gain that rises with depth also lifts the noise, so far shadows may be grey.
        floor = rng.uniform(0, 0.45) * (rng.random() < 0.65)
        floor = floor * (depths / rng.uniform(25, 60)).clip(0, 1) * (1 + 0.04 * speckle)
        picture = np.sqrt(picture * picture + floor * floor)
        picture = picture.clip(0, 1) ** float(np.exp(rng.uniform(-0.35, 0.6)))
        picture *= (np.abs(angles) < self.half_fan) & (depths > 0) & (depths < self.depths[-1])
        if rng.random() < 0.25:  # As in a volume that was rebuilt from frames.
            picture = ndimage.gaussian_filter(picture, rng.uniform(0.3, 1.1) / pixel_mm)
        return picture

    def _echoes(
        self, grey: np.ndarray, loss: np.ndarray, height: float, rng: np.random.Generator
    ) -> np.ndarray:
        angles, depths = self.angles, self.depths
        # The rectal wall's layers, and the probe's own face.
        wall_mm = rng.uniform(1.5, 5.5)
        layers = Noise(rng, (0.8, rng.uniform(1, 2.2), 15))(angles, depths[:12], height)
        wall = (wall_mm - depths[:12]).clip(0, 1)
        near = grey[:, :12]
        near += wall * (rng.uniform(0.1, 0.55) + rng.uniform(0.03, 0.18) * layers - near)
        near += rng.uniform(0, 0.8) * band(depths[:12] - 0.7, 0.5)

        # Gas and poor contact darken whole beams.
        contact = Noise(rng, (rng.uniform(0.1, 0.5), 1, 15))(angles, 0.0, height)
        shade = rng.uniform(0, 0.12) * contact + (contact - rng.uniform(1, 3.5)).clip(0, 2)
        shade = shade + rng.uniform(0, 0.8) * rng.random() * np.abs(angles / self.half_fan) ** 4
        gain = Noise(rng, 30)(0.0, depths, 0.0) * rng.uniform(0, 0.12)
        gain -= rng.uniform(-0.003, 0.016) * (depths - 15)
        echoes = grey.clip(0, 1.3) * np.exp(gain - shade - _SAMPLE_MM * np.cumsum(loss, axis=1))
        # An operator sets the gain by the tissue ahead of the probe.
        echoes *= rng.uniform(0.25, 0.52) / max(echoes[20:-20:4, 6:50:2].mean(), 0.2)
        return ndimage.gaussian_filter1d(echoes, rng.uniform(0.4, 1.3), axis=0, truncate=2.5)
