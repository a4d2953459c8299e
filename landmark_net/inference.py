"""A trained detector, from a frame's pixels to six points."""

import functools
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from data_tools.errors import InputError
from data_tools.sweeps import Sweep
from data_tools.training import Tensor
from data_tools.training.checkpoints import load_weights, read_notes
from data_tools.training.export import export, onnx_runner, to_onnx
from data_tools.training.layers import folded, in_stock_layers
from data_tools.ultrasound.canvas import Canvas
from data_tools.ultrasound.contours import BLANK, FOUND, NO_GLAND, is_clockwise
from landmark_net.decoding import find_peaks
from landmark_net.networks import CLASSES, build_detector
from landmark_net.runs import NETWORK, LandmarkRun

# A frame's median peak must reach this share of the typical peak in validation.
_LEAST_SHARE = 0.4


def probabilities(logits: Tensor) -> Tensor:
    """Seven classes, then any contour."""
    parts = [ops.softmax(logits[..., :CLASSES])]
    if logits.shape[-1] > CLASSES:
        parts.append(ops.sigmoid(logits[..., CLASSES:]))
    return ops.concatenate(parts, axis=-1)


def maps_function(network: keras.Model, size: int) -> Any:
    """From `image` (batch, size, size, 1) in [0, 1] to `maps`."""
    signature = [tf.TensorSpec((None, size, size, 1), name="image")]
    return tf.function(
        lambda image: {"maps": probabilities(network(image))}, signature, autograph=False
    )


@dataclass(frozen=True, eq=False)
class Detection:
    points: np.ndarray  # (6, 2) in the frame's own pixels; NaN if it is blank
    confidence: np.ndarray  # (6,) from 0 to 1; 0 unless a gland was found
    status: str


class FrameDetector:
    """Detects with a network's current weights."""

    def __init__(
        self, network: keras.Model, canvas: Canvas, sigma_mm: float, typical_peak: float = 0.5
    ) -> None:
        self.canvas, self.sigma_mm, self.typical_peak = canvas, sigma_mm, typical_peak
        self._use(network)

    def batch_maps(self, pixels: np.ndarray) -> np.ndarray:
        """(batch, size, size, 7 or 8) for uint8 canvases."""
        return self._function(pixels[..., None] / np.float32(255))["maps"].numpy()

    def maps(self, pixels: np.ndarray) -> np.ndarray:
        return self.batch_maps(pixels[None])[0]

    def peaks(self, maps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return find_peaks(maps, self.sigma_mm / self.canvas.spacing_mm)

    def detect(self, sweep: Sweep, frame: int = 0) -> Detection:
        pixels = self.canvas.draw(sweep, frame)
        if not pixels.any():
            return Detection(np.full((6, 2), np.nan), np.zeros(6), BLANK)
        points, peaks = self.peaks(self.maps(pixels))
        found = np.median(peaks) >= _LEAST_SHARE * self.typical_peak and is_clockwise(points)
        in_frame = self.canvas.to_pixels(sweep, points)
        return Detection(in_frame, peaks.astype(float) * found, FOUND if found else NO_GLAND)

    def _use(self, network: keras.Model) -> None:
        self._network, self._function = network, maps_function(network, self.canvas.size)


class LandmarkDetector(FrameDetector):
    """A run's weights that validated best."""

    def __init__(self, path: Path | str) -> None:
        self.run = run = LandmarkRun.open(path)
        run.announce()
        weights = run.trained_model(NETWORK, run.settings.steps)
        if not (typical_peak := read_notes(weights).get("typical_peak")):
            raise InputError(
                f"{run.folder}: has not reached its first validation. Resume training."
            )
        network = build_detector(run.settings, run.canvas.size)
        load_weights(network, weights)
        super().__init__(network, run.canvas, run.settings.sigma_mm, typical_peak)
        self._frozen = not tf.config.list_logical_devices("GPU")

    @functools.cached_property
    def network(self) -> keras.Model:
        """In stock Keras layers, from images to logits. Detection follows any change to it."""
        self._use(in_stock_layers(self._network))
        self._frozen = False
        return self._network

    def batch_maps(self, pixels: np.ndarray) -> np.ndarray:
        # On a CPU, a frozen copy in ONNX Runtime is quicker, while nobody can change the weights.
        if self._frozen:
            return self._onnx(pixels[..., None] / np.float32(255))
        return super().batch_maps(pixels)

    def export(self, folder: Path | str) -> None:
        description = {
            **asdict(self.canvas),
            "sigma_mm": self.sigma_mm,
            "least_median_peak": _LEAST_SHARE * self.typical_peak,
            "synthetic": self.run.synthetic,
        }
        network, _ = folded(self._network)
        export(maps_function(network, self.canvas.size), network.weights, Path(folder), description)

    @functools.cached_property
    def _onnx(self) -> Callable[[np.ndarray], np.ndarray]:
        return onnx_runner(to_onnx(maps_function(folded(self._network)[0], self.canvas.size)))
