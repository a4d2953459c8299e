"""Eq. 1 to 4 as functions of logits. Eq. 1 and 2 are means over the pixels."""

import math

from keras import ops

from data_tools.training import Tensor
from data_tools.ultrasound.contours import LANDMARKS


def per_landmark(size: int, sigma: float) -> float:
    """Turns a mean over the pixels into their sum over the area of the six Gaussians.

    Nearly every pixel is plain background, so a mean is tiny, and Eq. 4 drowns it at the paper's
    lambda 2. This sum depends on neither the resolution nor the padding.
    """
    return size**2 / (LANDMARKS * 2 * math.pi * sigma**2)


def landmark_loss(targets: Tensor, logits: Tensor) -> Tensor:
    """Eq. 1: -E[log S_lm(x)], for soft labels and logits (batch, rows, columns, 7)."""
    return ops.mean(ops.categorical_crossentropy(targets, logits, from_logits=True))


def contour_loss(targets: Tensor, logits: Tensor) -> Tensor:
    """Eq. 2: -E[log S_cnt(x)], for the two classes on and off the contour."""
    return ops.mean(ops.softplus(logits) - targets * logits)


def discriminator_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    """Eq. 3: -E[log D(x, y_cnt)] - E[log(1 - D(x, S_cnt(x)))]."""
    return ops.mean(ops.softplus(-real_logits)) + ops.mean(ops.softplus(fake_logits))


def adversarial_loss(fake_logits: Tensor) -> Tensor:
    """Eq. 4: -E[log D(x, S_cnt(x))]."""
    return ops.mean(ops.softplus(-fake_logits))
