"""What `simulate_motion` draws from."""

from dataclasses import dataclass

import numpy as np

from data_tools.settings import Settings, seed_setting, setting

Range = tuple[float, float]
_ANY, _MODULUS = (-45.0, 45.0), (1.0, 1e9)


@dataclass(frozen=True, kw_only=True)
class SimulationSettings(Settings):
    """Each range is low,high, and is drawn from uniformly."""

    title = "Mechanics"

    nodes: int = setting(2000, "Rough number of nodes in the mesh.", within=(300, 30_000))
    shift_right_mm: Range = setting((-8.0, 8.0), "Probe shift to the right.", within=_ANY)
    shift_anterior_mm: Range = setting((-5.0, 7.0), "Probe shift to the front.", within=_ANY)
    shift_superior_mm: Range = setting((-6.0, 6.0), "Probe shift to the head.", within=_ANY)
    tilt_right_deg: Range = setting((-6.0, 6.0), "Tilt of its tip to the right.", within=_ANY)
    tilt_anterior_deg: Range = setting((-6.0, 6.0), "Tilt of its tip to the front.", within=_ANY)
    balloon_mm: Range = setting((0.0, 6.0), "Growth of the balloon's radius.", within=_ANY)
    gland_shear_pa: Range = setting((3000.0, 12000.0), "Shear modulus, gland.", within=_MODULUS)
    tissue_shear_pa: Range = setting((1500.0, 4000.0), "Shear modulus, rest.", within=_MODULUS)
    seed: int = seed_setting()

    def draw(self, rng: np.random.Generator) -> dict[str, float]:
        return self.at(rng.random(len(self.ranges)))

    @property
    def ranges(self) -> dict[str, list[float]]:
        return {name: sorted(ends) for name, ends in vars(self).items() if isinstance(ends, tuple)}

    def at(self, shares: np.ndarray) -> dict[str, float]:
        """The values that lie these shares of the way along each range."""
        each = zip(self.ranges.items(), shares.tolist(), strict=True)
        return {name: round(low + (high - low) * share, 3) for (name, (low, high)), share in each}
