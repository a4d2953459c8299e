"""Eq. 1 to 3 as functions of logits (batch, 1): -log D is softplus(-logit)."""

from keras import ops

from data_tools.training import Tensor


def generator_loss(fake_logits: Tensor) -> Tensor:
    """Eq. 1, first term: -1/2 E[log D(G(z, C(y)), C(y))]."""
    return 0.5 * ops.mean(ops.softplus(-fake_logits))


def l2_loss(real: Tensor, fake: Tensor, weight: float, reduction: str = "sum") -> Tensor:
    """Eq. 1, second term: 1/2 lambda E[|x - G(z, C(y))|^2], for fields scaled to [-1, 1]."""
    squares = ops.reshape(ops.square(real - fake), (ops.shape(real)[0], -1))
    gather = ops.sum if reduction == "sum" else ops.mean
    return 0.5 * weight * ops.mean(gather(squares, axis=1))


def discriminator_loss(real_logits: Tensor, fake_logits: Tensor, real_label: float) -> Tensor:
    """Eq. 2: -1/2 E[log D(x, C(y))] - 1/2 E[log(1 - D(G(z, C(y)), C(y)))].

    Smoothing is one-sided: real fields aim at `real_label`, and fakes still aim at 0.
    """
    real = real_label * ops.softplus(-real_logits) + (1 - real_label) * ops.softplus(real_logits)
    return 0.5 * ops.mean(real) + 0.5 * ops.mean(ops.softplus(fake_logits))


def conditioner_loss(real_logits: Tensor) -> Tensor:
    """Eq. 3: -1/2 E[log D(x, C(y))]."""
    return 0.5 * ops.mean(ops.softplus(-real_logits))
