"""One conditional GAN, and the step that updates D, then G, then C."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from cganmotion import losses
from cganmotion.networks import Conditioner, Discriminator, Generator
from cganmotion.settings import GanSettings
from data_tools.nn import Tensor, replicas
from data_tools.nn.updates import Trainer, named_weights, precision


class Sampler(keras.Model):
    """C and G: all that sampling needs. Fields are scaled to [-1, 1]."""

    def __init__(self, settings: GanSettings, field_size: int) -> None:
        super().__init__(name="sampler")
        self.conditioner = Conditioner(settings, field_size) if settings.conditioned else None
        self.generator = Generator(settings, field_size)
        self.built = True

    def condition(self, image: Tensor, **options: Any) -> list[Tensor]:
        return self.conditioner(image, **options) if self.conditioner else []

    def call(self, noise: Tensor, image: Tensor) -> Tensor:
        """One image for all of the noise, or one for each row of it."""
        return self.generator(noise, self.condition(image))

    def named_weights(self, prefix: str = "") -> dict[str, keras.Variable]:
        pairs = (pair for network in self.layers for pair in named_weights(network).items())
        return {prefix + name: weight for name, weight in pairs}


class MotionGan(Trainer):
    def __init__(self, settings: GanSettings, field_size: int, stream: int = 0) -> None:
        """`stream` gives each member of an ensemble its own initial weights."""
        super().__init__(settings.precision, settings.seed, stream)
        self.settings = settings
        with precision(settings.precision):
            self.sampler = Sampler(settings, field_size)
            self.discriminator = Discriminator(settings, field_size)
        rates = {
            "discriminator": settings.discriminator_rate,
            "conditioner": settings.conditioner_rate,
        }
        decay = settings.weight_decay if settings.weight_decay_form == "decoupled" else None
        for network in (self.discriminator, *self.sampler.layers):
            rate = rates.get(network.name)
            rate = settings.learning_rate if rate is None else rate
            adam = keras.optimizers.Adam(rate, beta_1=0.5, weight_decay=decay)
            adam.exclude_from_weight_decay(var_names=["bias", "gamma"])
            self.register(network, adam)
        self.average = Sampler(settings, field_size) if settings.average_decay else None
        for average, weight in self._averaged_pairs():
            average.assign(weight)

    def train_step(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """`batch` has `field` (B, X, Y, Z, 3), `image` (B, ..., 1) and int32 `seed` (5, 2)."""
        real, seeds = batch["field"], ops.unstack(batch["seed"])
        noise = replicas.draw(
            tf.random.stateless_normal, (real.shape[0], self.settings.noise_size), seeds[0]
        )
        # Neither C nor G changes before its own turn, so one pass of each serves all three updates.
        with tf.GradientTape() as conditioner_tape:
            conditioning = self.sampler.condition(batch["image"], seed=seeds[1], training=True)
        with tf.GradientTape() as generator_tape:
            fake = self.sampler.generator(noise, conditioning, seeds[2:4], training=True)
        if self.settings.instance_noise:
            # The same for both, so that it cancels in Eq. 1's L2 term.
            blur = replicas.draw(tf.random.stateless_normal, tuple(real.shape), seeds[4])
            with generator_tape:
                real, fake = (x + self.settings.instance_noise * blur for x in (real, fake))

        results = self.update_discriminator(real, fake, conditioning)
        results |= self.update_generator(real, fake, conditioning, generator_tape)
        if conditioning:
            results |= self.update_conditioner(real, conditioning, conditioner_tape)
        for average, weight in self._averaged_pairs():
            average.assign(average + (1 - self.settings.average_decay) * (weight - average))
        return results

    def update_discriminator(
        self, real: Tensor, fake: Tensor, conditioning: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        with tf.GradientTape() as tape:
            real_logits, fake_logits = self.discriminator([real, fake], conditioning)
            loss = losses.discriminator_loss(real_logits, fake_logits, self.settings.real_label)
            total = loss + self._penalty(self.discriminator)
        self.descend(self.discriminator, total, tape)
        return {
            "loss/discriminator": loss,
            "accuracy/real": ops.mean(ops.cast(real_logits > 0, "float32")),
            "accuracy/fake": ops.mean(ops.cast(fake_logits < 0, "float32")),
        }

    def update_generator(
        self, real: Tensor, fake: Tensor, conditioning: Sequence[Tensor], tape: tf.GradientTape
    ) -> dict[str, Tensor]:
        with tape:
            adversarial = losses.generator_loss(*self.discriminator([fake], conditioning))
            l2 = losses.l2_loss(real, fake, self.settings.l2_weight, self.settings.l2_reduction)
            total = adversarial + l2 + self._penalty(self.sampler.generator)
        self.descend(self.sampler.generator, total, tape)
        return {"loss/generator_adversarial": adversarial, "loss/generator_l2": l2}

    def update_conditioner(
        self, real: Tensor, conditioning: Sequence[Tensor], tape: tf.GradientTape
    ) -> dict[str, Tensor]:
        with tape:
            loss = losses.conditioner_loss(*self.discriminator([real], conditioning))
            total = loss + self._penalty(self.sampler.conditioner)
        self.descend(self.sampler.conditioner, total, tape)
        return {"loss/conditioner": loss}

    def state(self) -> dict[str, Any]:
        return super().state() | (self.average.named_weights("average/") if self.average else {})

    def _penalty(self, network: keras.Model) -> Tensor:
        if self.settings.weight_decay_form != "penalty":
            return 0.0
        kernels = [weight for weight in network.trainable_variables if weight.name == "kernel"]
        return self.settings.weight_decay * sum(ops.sum(ops.square(one)) for one in kernels)

    def _averaged_pairs(self) -> list[tuple[keras.Variable, keras.Variable]]:
        if not self.average:
            return []
        return list(zip(self.average.weights, self.sampler.weights, strict=True))
