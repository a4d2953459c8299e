"""A trained detector, from a frame's pixels to six points."""

import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from keras import ops

from data_tools.canvas import Canvas
from data_tools.checkpoints import CHECKPOINT, load_arrays, restore
from data_tools.contours import BLANK, FOUND, NO_GLAND, is_clockwise
from data_tools.errors import InputError, reading
from data_tools.nn import Tensor
from data_tools.nn.export import export, onnx_runner, to_onnx
from data_tools.nn.updates import named_weights
from data_tools.runs import RUN_FILE, Run
from data_tools.sweeps import Sweep
from landmark_net.decoding import find_peaks
from landmark_net.gan import BEST
from landmark_net.networks import CLASSES, Detector
from landmark_net.settings import LandmarkSettings

KIND = "landmarks"
NETWORK = "network"
# A frame's median peak must reach this share of the typical peak in validation.
_LEAST_SHARE = 0.4


def maps_function(detector: Detector, size: int) -> Any:
    """From `image` (batch, size, size, 1) in [0, 1] to `maps`: seven classes, then any contour."""

    @tf.function(input_signature=[tf.TensorSpec((None, size, size, 1), name="image")])
    def maps(image: Tensor) -> dict[str, Tensor]:
        logits = detector(image)
        parts = [ops.softmax(logits[..., :CLASSES])]
        if logits.shape[-1] > CLASSES:
            parts.append(ops.sigmoid(logits[..., CLASSES:]))
        return {"maps": ops.concatenate(parts, axis=-1)}

    return maps


@dataclass(frozen=True, eq=False)
class Detection:
    points: np.ndarray  # (6, 2) in the frame's own pixels; NaN if it is blank
    confidence: np.ndarray  # (6,) from 0 to 1; 0 unless a gland was found
    status: str


class LandmarkDetector:
    """The weights that validated best, with batch normalisation folded into them."""

    def __init__(self, folder: Path | str) -> None:
        self.run = Run.open(folder, KIND)
        self.run.announce()
        self.run.require_trained(self.run.folder / NETWORK)
        self.settings = self.run.settings_as(LandmarkSettings)
        with reading(self.run.folder / RUN_FILE, "a run description"):
            self.canvas = Canvas(**self.run.model["canvas"])
        checkpoint = self.run.folder / NETWORK / CHECKPOINT
        self.typical_peak = float(load_arrays(checkpoint, BEST + "peak")[BEST + "peak"])
        if not self.typical_peak:
            raise InputError(f"{folder}: has not reached its first validation. Resume training.")
        self.network = Detector(self.settings)
        restore(checkpoint, {BEST + name: w for name, w in named_weights(self.network).items()})
        self._function = maps_function(self.network, self.canvas.size)

    def maps(self, pixels: np.ndarray) -> np.ndarray:
        """(size, size, 7 or 8) for one uint8 canvas."""
        return self._runner(pixels[None, :, :, None] / np.float32(255))[0]

    def peaks(self, maps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return find_peaks(maps, self.settings.sigma_mm / self.canvas.spacing_mm)

    def detect(self, sweep: Sweep, frame: int = 0) -> Detection:
        pixels = self.canvas.draw(sweep, frame)
        if not pixels.any():
            return Detection(np.full((6, 2), np.nan), np.zeros(6), BLANK)
        points, peaks = self.peaks(self.maps(pixels))
        found = np.median(peaks) >= _LEAST_SHARE * self.typical_peak and is_clockwise(points)
        own = self.canvas.to_pixels(sweep, points)
        return Detection(own, peaks.astype(float) * found, FOUND if found else NO_GLAND)

    def export(self, folder: Path) -> None:
        description = {
            **asdict(self.canvas),
            "sigma_mm": self.settings.sigma_mm,
            "least_median_peak": _LEAST_SHARE * self.typical_peak,
            "synthetic": self.run.synthetic,
        }
        export(self._function, self.network.weights, folder, description)

    @functools.cached_property
    def _runner(self) -> Callable[[np.ndarray], np.ndarray]:
        if tf.config.list_logical_devices("GPU"):
            return lambda images: self._function(images)["maps"].numpy()
        return onnx_runner(to_onnx(self._function))
