"""The layers of section 2."""

from typing import Any

import keras
import numpy as np
from keras import ops

from cganmotion.convolutions import conv3d, deconv3d
from data_tools.nn import Tensor, replicas
from data_tools.nn.layers import Filter


class Conv(Filter):
    """A convolution of a volume, or of a pair (volume, conditioning) joined on their channels."""

    def __init__(self, inputs: int, outputs: int, **options: Any) -> None:
        super().__init__((3, 3, 3, inputs, outputs), **options)

    def apply(self, x: Tensor, kernel: Tensor) -> Tensor:
        if not isinstance(x, tuple):
            return conv3d(x, kernel)
        # Convolving the parts apart lets fields that share an image share that half of the work.
        volume, conditioning = x
        own = conv3d(volume, kernel[..., : volume.shape[-1], :])
        shared = conv3d(conditioning, kernel[..., volume.shape[-1] :, :])
        total = ops.reshape(own, (-1, int(np.prod(shared.shape)))) + ops.reshape(shared, (1, -1))
        return ops.reshape(total, (-1, *own.shape[1:]))


class Deconv(Filter):
    """Doubles a cube, and crops it to `size` if that is odd."""

    def __init__(self, inputs: int, outputs: int, size: int, *, normalise: bool, name: str) -> None:
        super().__init__((3, 3, 3, inputs, outputs), normalise=normalise, name=name)
        self.size = size

    def apply(self, x: Tensor, kernel: Tensor) -> Tensor:
        y = deconv3d(x, kernel)
        return y if y.shape[1] == self.size else y[:, : self.size, : self.size, : self.size]


class MinibatchDiscrimination(keras.layers.Layer):
    """Appends o_k(x_i) = sum over j != i of exp(-|M_ik - M_jk|_1), with M = x T."""

    def __init__(self, features: int, kernels: int, dimensions: int, name: str) -> None:
        super().__init__(name=name, dtype="float32")
        # Any larger, and every exp(-L1) starts at zero, and its gradient with it.
        small = 4 / (dimensions * features**0.5)
        self.kernel_initializer = keras.initializers.RandomNormal(stddev=small)
        shape = (features, kernels, dimensions)
        self.kernel = self.add_weight(shape, self.kernel_initializer, name="kernel")
        self.built = True

    def call(self, features: Tensor) -> Tensor:
        rows = ops.einsum("bf,fkd->bkd", features, self.kernel)
        distances = ops.sum(ops.abs(rows[:, None] - replicas.gather(rows)[None]), axis=-1)
        closeness = ops.sum(ops.exp(-distances), axis=1) - 1  # Less each sample's own exp(0).
        return ops.concatenate([features, closeness], axis=-1)
