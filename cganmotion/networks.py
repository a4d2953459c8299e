"""The conditioner, generator and discriminator of section 2 (Figs. 1 to 3).

Volumes are (batch, X, Y, Z, channels). G and D work at three levels: the field's size, half of it
and a quarter. `conditioning` holds C(y) at those sizes, finest first; it is empty without C.
"""

import math
from collections.abc import Sequence

import keras
from keras import ops

from cganmotion.convolutions import resize3d
from cganmotion.layers import Conv, Deconv, MinibatchDiscrimination
from cganmotion.settings import GanSettings
from data_tools.nn import Tensor
from data_tools.nn.replicas import dropout

LEAKY_SLOPE = 0.2


def level_sizes(field_size: int, levels: int = 3) -> list[int]:
    return [math.ceil(field_size / 2**level) for level in range(levels)]


def conditioning_channels(settings: GanSettings) -> int:
    return 4 * settings.conditioner_channels if settings.conditioned else 0


def dense(inputs: int, outputs: int, name: str) -> keras.layers.Dense:
    layer = keras.layers.Dense(outputs, name=name)
    layer.build((None, inputs))
    return layer


def _joined(x: Tensor, conditioning: Sequence[Tensor], level: int) -> Tensor:
    return (x, conditioning[level]) if conditioning else x


def _leaky(x: Tensor) -> Tensor:
    return ops.leaky_relu(x, LEAKY_SLOPE)


class Conditioner(keras.Model):
    """C(y): three conv-BN-relu layers, with max pooling in the second and dropout in the third."""

    def __init__(self, settings: GanSettings, field_size: int) -> None:
        super().__init__(name="conditioner")
        width = settings.conditioner_channels
        self.sizes, self.rate = level_sizes(field_size), settings.conditioner_dropout
        self.first = Conv(1, width, normalise=True, name="conv1")
        self.second = Conv(width, 2 * width, normalise=True, name="conv2")
        self.third = Conv(2 * width, 4 * width, normalise=True, name="conv3")
        self.built = True

    def features(self, image: Tensor, seed: Tensor = None, training: bool = False) -> Tensor:
        x = ops.relu(self.first(image, training=training))
        # A CPU cannot pool float16. Pooling before the relu gives the same result for less work.
        x = ops.cast(self.second(x, training=training), "float32")
        x = ops.relu(ops.max_pool(x, 2, padding="same"))
        return dropout(ops.relu(self.third(x, training=training)), self.rate, seed)

    def call(self, image: Tensor, seed: Tensor = None, training: bool = False) -> list[Tensor]:
        features = self.features(image, seed, training)
        return [resize3d(features, size) for size in self.sizes]


class Generator(keras.Model):
    """G(z, C(y)): a tanh projection, then three deconv-conv pairs that end in tanh."""

    def __init__(self, settings: GanSettings, field_size: int) -> None:
        super().__init__(name="generator")
        *sizes, start = level_sizes(field_size, 4)
        width, extra = settings.generator_channels, conditioning_channels(settings)
        self.start_shape, self.rate = (start, start, start, width), settings.generator_dropout
        self.projection = dense(settings.noise_size, math.prod(self.start_shape), "projection")
        widths = [width // 4, width // 2, width, width]
        self.deconvs = [
            Deconv(widths[level + 1], widths[level], size, normalise=True, name=f"deconv{level}")
            for level, size in enumerate(sizes)
        ]
        # Most of a scaled field is near zero, so the output starts there.
        small = keras.initializers.RandomNormal(stddev=0.005)
        self.convs = [
            Conv(widths[0] + extra, 3, normalise=False, name="conv0", initializer=small),
            Conv(widths[1] + extra, widths[1], normalise=True, name="conv1"),
            Conv(widths[2] + extra, widths[2], normalise=True, name="conv2"),
        ]
        self.built = True

    def call(
        self,
        noise: Tensor,
        conditioning: Sequence[Tensor],
        seeds: Sequence[Tensor] = (None, None),
        training: bool = False,
    ) -> Tensor:
        x = dropout(ops.tanh(self.projection(noise)), self.rate, seeds[0])
        x = ops.reshape(x, (-1, *self.start_shape))
        for level in (2, 1):
            x = ops.relu(self.deconvs[level](x, training=training))
            x = ops.relu(self.convs[level](_joined(x, conditioning, level), training=training))
        x = dropout(ops.relu(self.deconvs[0](x, training=training)), self.rate, seeds[1])
        return ops.cast(ops.tanh(self.convs[0](_joined(x, conditioning, 0))), "float32")


class Discriminator(keras.Model):
    """D(x, C(y)) as a logit: down by resizing, up by deconv-conv, with three residual sums."""

    def __init__(self, settings: GanSettings, field_size: int) -> None:
        super().__init__(name="discriminator")
        self.sizes, extra = level_sizes(field_size), conditioning_channels(settings)
        widths = [settings.discriminator_channels * 2**level for level in range(3)]
        self.downs = [
            Conv(inputs + extra, widths[level], normalise=False, name=f"down{level}")
            for level, inputs in enumerate([3, *widths[:2]])
        ]
        self.deconvs = [
            Deconv(widths[level + 1], widths[level], size, normalise=False, name=f"deconv{level}")
            for level, size in enumerate(self.sizes[:2])
        ]
        self.ups = [
            Conv(width, width, normalise=False, name=f"up{level}")
            for level, width in enumerate(widths)
        ]
        features, kernels = settings.minibatch_features, settings.minibatch_kernels
        self.projection = dense(self.sizes[2] ** 3 * widths[0], features, "projection")
        self.minibatch = MinibatchDiscrimination(
            features, kernels, settings.minibatch_dimensions, "minibatch"
        )
        self.logit = dense(features + kernels, 1, "logit")
        self.built = True

    def call(self, batches: Sequence[Tensor], conditioning: Sequence[Tensor]) -> list[Tensor]:
        """Logits (batch, 1) for each batch of fields. The minibatch layer sees each on its own."""
        x, shortcuts = ops.concatenate(batches), []
        for level, size in enumerate(self.sizes):
            x = _leaky(self.downs[level](_joined(resize3d(x, size), conditioning, level)))
            shortcuts.append(x)
        x = _leaky(self.ups[2](x) + shortcuts[2])
        for level in (1, 0):
            x = _leaky(self.ups[level](_leaky(self.deconvs[level](x))) + shortcuts[level])
        pooled = resize3d(x, self.sizes[2])
        features = _leaky(self.projection(ops.reshape(pooled, (x.shape[0], -1))))
        parts = ops.split(features, len(batches))
        return [ops.cast(self.logit(self.minibatch(part)), "float32") for part in parts]
