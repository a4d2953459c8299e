"""Hu et al. 2017, "Intraoperative Organ Motion Models with an Ensemble of Conditional
Generative Adversarial Networks"."""

from typing import TYPE_CHECKING, Any

import data_tools  # noqa: F401  Sets TensorFlow's defaults before anything imports it.

if TYPE_CHECKING:
    from cganmotion.gan.model import MotionGan

__all__ = ["MotionGan"]


def __getattr__(name: str) -> Any:
    """TensorFlow takes seconds to import, so that waits until a model is asked for."""
    if name != "MotionGan":
        raise AttributeError(name)
    from cganmotion.gan.model import MotionGan

    return MotionGan
