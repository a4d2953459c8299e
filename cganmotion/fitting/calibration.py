"""What paired landmarks teach: the prior's scales, a site's bias, and the radius."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cganmotion.fitting.bias import Bias
from cganmotion.fitting.prior import Scales
from data_tools.errors import InputError, reading
from data_tools.io.files import read_json, read_versioned, structured, write_json
from data_tools.io.outputs import output_file

FORMAT_VERSION = 1
KIND = "fit calibration"
REGION = 0.9


@dataclass(frozen=True)
class Radius:
    """From the posterior's own 90% radius r to the calibrated one, hypot(gain r, extra_mm)."""

    gain: float
    extra_mm: float

    def __post_init__(self) -> None:
        if not (0 < self.gain < 1e3 and 0 <= self.extra_mm < 1e3):
            raise ValueError("its radius must be positive")

    def __call__(self, posterior_mm: np.ndarray) -> np.ndarray:
        return np.hypot(self.gain * posterior_mm, self.extra_mm)


@dataclass(frozen=True)
class Calibration:
    """The defaults are from the example pairs, without their bias."""

    scales: Scales = Scales()
    radius: Radius = Radius(1.0, 8.0)
    detected_radius: Radius = Radius(1.0, 14.0)
    bias: Bias | None = None
    simulated: bool = False
    patients: tuple[str, ...] = ()  # Those it learnt from, and their MR glands' fingerprints.
    fingerprints: tuple[str, ...] = ()

    @classmethod
    def read(cls, path: Path | str) -> "Calibration":
        path = Path(path)
        if read_json(path).get("kind") != KIND:
            raise InputError(f"{path}: is not a calibration from calibrate_fit.")
        content = read_versioned(path.parent, path.name, "a calibration", FORMAT_VERSION)
        with reading(path, "a calibration"):
            calibration = structured(content, cls)
            # A default must not stand in for a value that the file has lost.
            if lost := _names(asdict(calibration)) - _names(content):
                raise ValueError(f"it has no {min(lost)}")
            return calibration

    def write(self, path: Path | str) -> None:
        with output_file(Path(path), KIND) as partial:
            write_json(partial, {"format_version": FORMAT_VERSION, "kind": KIND, **asdict(self)})

    @property
    def basis_of_radius(self) -> str:
        if self.simulated:
            return "The radius is calibrated on simulations, and is too small for real scans."
        source = f"{len(self.patients)} patients" if self.patients else "the example pairs"
        return f"The radius is calibrated on {source}, and includes the error of placing landmarks."


def _names(content: dict[str, Any]) -> set[str]:
    inner = {f"{a}.{b}" for a, part in content.items() if isinstance(part, dict) for b in part}
    return set(content) | inner
