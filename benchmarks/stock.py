"""The baselines in Keras: our networks as stock layers run them, or without one of our tricks."""

from unittest.mock import patch

from keras import layers, ops

from data_tools import acceleration
from data_tools.acceleration import conv3d, winograd
from data_tools.training import Tensor

STOCK = "stock"


def probabilities(logits: Tensor) -> Tensor:
    return ops.concatenate([ops.softmax(logits[..., :7]), ops.sigmoid(logits[..., 7:])], axis=-1)


def switch_off(trick: str) -> None:
    """For the rest of this process. `STOCK` switches off all of them, and any other name none."""
    merged, alone = acceleration._merged_with, acceleration._alone

    def unmerged(kind: type) -> object:
        return lambda before, layer: None if isinstance(before, kind) else merged(before, layer)

    def stock_normalization(layer: layers.Layer) -> object:
        return None if isinstance(layer, layers.BatchNormalization) else alone(layer)

    replacements = {
        STOCK: (acceleration, "has_gpu", lambda: True),
        "planar_gradients": (conv3d, "needs_planar_gradients", lambda: False),
        "convolve_apart": (acceleration, "_merged_with", unmerged(layers.Concatenate)),
        "upsampling": (acceleration, "_merged_with", unmerged(layers.UpSampling2D)),
        "winograd": (winograd, "pays", lambda *_: False),
        "normalization": (acceleration, "_alone", stock_normalization),
    }
    if trick in replacements:
        patch.object(*replacements[trick]).start()
