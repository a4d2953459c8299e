"""A convolution's weights, with its bias or its batch normalisation."""

import keras
from keras import ops

from data_tools.nn import Tensor, replicas

# Keras's 0.99 leaves the moving statistics stale after a short run.
MOMENTUM = 0.9
EPSILON = 1e-3


class Filter(keras.layers.Layer):
    """Subclasses define `apply`, the linear part. This class adds what follows it."""

    def __init__(
        self, shape: tuple[int, ...], *, normalise: bool, name: str, initializer: object = None
    ) -> None:
        super().__init__(name=name)
        self.channels, self.normalise = shape[-1], normalise
        self.kernel_initializer = keras.initializers.get(initializer or "glorot_uniform")
        self.kernel = self.add_weight(shape, self.kernel_initializer, name="kernel")
        self.bias = self.add_weight((self.channels,), "zeros", name="bias")
        if normalise:
            self.gamma = self.add_weight((self.channels,), "ones", name="gamma")
            self.mean = self._statistic("zeros", "mean")
            self.variance = self._statistic("ones", "variance")
        self.built = True

    def apply(self, x: Tensor, kernel: Tensor) -> Tensor:
        raise NotImplementedError

    def call(self, x: Tensor, training: bool = False) -> Tensor:
        if training and self.normalise:
            return self._batch_normalised(self.apply(x, self.kernel))
        kernel, bias = self.folded()
        return ops.add(self.apply(x, kernel), bias)

    def folded(self) -> tuple[Tensor, Tensor]:
        """The kernel and bias that include the normalisation by moving statistics."""
        if not self.normalise:
            return ops.convert_to_tensor(self.kernel), ops.convert_to_tensor(self.bias)
        scale = self.gamma * ops.cast(ops.rsqrt(self.variance + EPSILON), self.compute_dtype)
        return self.kernel * scale, self.bias - ops.cast(self.mean, self.compute_dtype) * scale

    def _statistic(self, initializer: str, name: str) -> keras.Variable:
        return self.add_weight(
            (self.channels,),
            initializer,
            trainable=False,
            autocast=False,
            aggregation="only_first_replica",
            name=name,
        )

    def _batch_normalised(self, x: Tensor) -> Tensor:
        # Joins the last two axes: a CPU is slow to broadcast over a handful of channels.
        rows = ops.cast(ops.reshape(x, (-1, x.shape[-2] * self.channels)), "float32")
        sums = ops.stack([ops.mean(rows, axis=0), ops.mean(rows * rows, axis=0)])
        moments = replicas.mean(ops.mean(ops.reshape(sums, (2, -1, self.channels)), axis=1))
        mean, variance = moments[0], ops.maximum(moments[1] - moments[0] ** 2, 0.0)
        self.mean.assign(MOMENTUM * self.mean + (1 - MOMENTUM) * mean)
        self.variance.assign(MOMENTUM * self.variance + (1 - MOMENTUM) * variance)
        scale = ops.cast(self.gamma, "float32") * ops.rsqrt(variance + EPSILON)
        shift = ops.cast(self.bias, "float32") - mean * scale
        rows = rows * ops.tile(scale, [x.shape[-2]]) + ops.tile(shift, [x.shape[-2]])
        return ops.reshape(ops.cast(rows, x.dtype), x.shape)
