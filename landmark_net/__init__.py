"""Tuysuzoglu et al. 2018, "Deep Adversarial Context-Aware Landmark Detection for Ultrasound
Imaging"."""

import importlib
from typing import TYPE_CHECKING, Any

import data_tools  # noqa: F401  Sets TensorFlow's defaults before anything imports it.

if TYPE_CHECKING:
    from landmark_net.detection.inference import LandmarkDetector
    from landmark_net.gan import LandmarkGan

__all__ = ["LandmarkDetector", "LandmarkGan"]
_MODULES = {"LandmarkDetector": "detection.inference", "LandmarkGan": "gan"}


def __getattr__(name: str) -> Any:
    """TensorFlow takes seconds to import, so that waits until a model is asked for."""
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"landmark_net.{_MODULES[name]}"), name)
