"""Hu et al. 2017, "Intraoperative Organ Motion Models with an Ensemble of Conditional
Generative Adversarial Networks"."""

import importlib
from typing import TYPE_CHECKING, Any

import data_tools  # noqa: F401  Sets TensorFlow's defaults before anything imports it.

if TYPE_CHECKING:
    from cganmotion.extensions.paired_gan import PairedGan
    from cganmotion.gan.model import MotionGan

__all__ = ["MotionGan", "PairedGan"]


def __getattr__(name: str) -> Any:
    """TensorFlow takes seconds to import, so that waits until a model is asked for."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module("cganmotion.extensions.paired_gan"), name)
