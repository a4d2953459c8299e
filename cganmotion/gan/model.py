"""One conditional GAN, and the step that updates D, then G, then C."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from cganmotion.gan import losses
from cganmotion.gan.dataset import motion_dataset
from cganmotion.gan.ensemble import Mixture, Sampler
from cganmotion.gan.groups import GROUPS
from cganmotion.gan.networks import build_conditioner, build_discriminator, build_generator
from cganmotion.runs import split_of
from cganmotion.settings import GanSettings
from data_tools.errors import InputError
from data_tools.geometry import Volume
from data_tools.motion_records import MotionGrids, MotionRecords
from data_tools.training import Tensor, replicas
from data_tools.training.layers import precision, seeded, serializable
from data_tools.training.trainer import Logs, Trainer

Loss = Callable[..., Tensor]


@serializable
class MotionGan(Trainer):
    """Networks that are not given are the paper's. Theirs must take and give what those do.

    `groups` are those of section 3 that this GAN learns; each choice has its own randomness.
    """

    def __init__(
        self,
        settings: GanSettings,
        grids: MotionGrids,
        *,
        conditioner: keras.Model | None = None,
        generator: keras.Model | None = None,
        discriminator: keras.Model | None = None,
        groups: Sequence[int] = range(GROUPS),
        **kwargs: Any,
    ) -> None:
        super().__init__([settings.seed, sum(2**group for group in groups)], **kwargs)
        self.settings, self.grids, self.groups = settings, grids, tuple(groups)
        # The displacement that G's tanh calls 1. It is 0 until the first `dataset`.
        self.scale_mm = self.add_weight((), "zeros", trainable=False, name="scale_mm")
        rng = np.random.default_rng(self.seed)
        with precision(settings.precision):
            self.discriminator = discriminator or seeded(build_discriminator(settings, grids), rng)
            self.generator = generator or seeded(build_generator(settings, grids), rng)
            self.conditioner = conditioner
            if settings.conditioned and conditioner is None:
                self.conditioner = seeded(build_conditioner(settings, grids), rng)
        # Sampling uses C and G themselves, or their moving averages.
        networks = self.conditioner, self.generator
        self.sampler = Sampler(*(map(_copy, networks) if settings.average_decay else networks))

    @property
    def networks(self) -> dict[str, keras.Model]:
        networks = {"discriminator": self.discriminator, "generator": self.generator}
        return networks | ({"conditioner": self.conditioner} if self.conditioner else {})

    def compile(
        self,
        discriminator_optimizer: keras.Optimizer | str | None = None,
        generator_optimizer: keras.Optimizer | str | None = None,
        conditioner_optimizer: keras.Optimizer | str | None = None,
        discriminator_loss: Loss | None = None,
        generator_loss: Loss | None = None,
        reconstruction_loss: Loss | None = None,
        conditioner_loss: Loss | None = None,
        **kwargs: Any,
    ) -> None:
        """What is not given is the paper's. `losses` shows what each loss is called with."""
        given = {name: value for name, value in locals().items() if name.endswith(("zer", "loss"))}
        settings = self.settings
        self.discriminator_loss = discriminator_loss or partial(
            losses.discriminator_loss, real_label=settings.real_label
        )
        self.generator_loss = generator_loss or losses.generator_loss
        self.reconstruction_loss = reconstruction_loss or partial(
            losses.l2_loss, weight=settings.l2_weight, reduction=settings.l2_reduction
        )
        self.conditioner_loss = conditioner_loss or losses.conditioner_loss
        optimizers = {
            "discriminator": discriminator_optimizer or self._adam(settings.discriminator_rate),
            "generator": generator_optimizer or self._adam(None),
            "conditioner": conditioner_optimizer or self._adam(settings.conditioner_rate),
        }
        logs = ["loss/discriminator", "loss/generator_adversarial", "loss/generator_l2"]
        logs += ["loss/conditioner"] if self.conditioner and not settings.joint_conditioner else []
        self.compile_networks(
            optimizers, [*logs, "accuracy/real", "accuracy/fake"], given, **kwargs
        )

    def dataset(
        self, records: MotionRecords, patients: Sequence[str] | None = None
    ) -> tf.data.Dataset:
        """Endless batches from the current step on; by default, of the fold's training patients."""
        if records.grids != self.grids:
            raise InputError(f"{records.folder}: has {records.grids}, not {self.grids}.")
        patients = split_of(records, self.settings)["train"] if patients is None else patients
        if not self.scale_mm.numpy():
            self.scale_mm.assign(records.scale_mm(patients))
        scale_mm, step = float(self.scale_mm.numpy()), int(self.step.numpy())
        return motion_dataset(records, patients, self.groups, self.settings, scale_mm, step)

    def motion_model(self) -> Mixture:
        """For scoring and fitting. It follows the weights as they change."""
        if not (scale_mm := float(self.scale_mm.numpy())):
            raise InputError("This GAN has no scale yet. Fit it on `gan.dataset(records)` first.")
        return Mixture([self.sampler], [1.0], self.settings, self.grids, scale_mm)

    def sample(self, mr: Volume, count: int, seed: int = 0) -> list[Volume]:
        return self.motion_model().sample(mr, count, seed)

    def call(self, inputs: dict[str, Tensor]) -> Tensor:
        """A scaled field for each `image`, from its `noise` or from a fresh draw."""
        noise = inputs.get("noise")
        if noise is None:
            noise = tf.random.normal((ops.shape(inputs["image"])[0], self.settings.noise_size))
        return self.sampler({"noise": noise, "image": inputs.get("image")})

    def run_step(self, batch: dict[str, Tensor], seed: Tensor, training: bool) -> Logs:
        """`batch` has `field` (B, X, Y, Z, 3), scaled to [-1, 1], and `image` (B, ..., 1)."""
        real, settings = batch["field"], self.settings
        noise = replicas.normal((ops.shape(real)[0], settings.noise_size), seed)
        if settings.paired_modes:
            noise = ops.concatenate([batch["coefficients"], noise[:, settings.paired_modes :]], 1)
        joint = self.conditioner is not None and settings.joint_conditioner
        generator_tape = tf.GradientTape()
        conditioner_tape = generator_tape if joint else tf.GradientTape()
        # Neither C nor G changes before its own turn, so one pass of each serves all three updates.
        with conditioner_tape:
            features = (
                self.conditioner(batch["image"], training=training) if self.conditioner else []
            )
        conditioning = keras.tree.flatten(features)
        with generator_tape:
            fake = self.generator([noise, *conditioning], training=training)
            if settings.instance_noise and training:
                # The same for both, so that it cancels in Eq. 1's L2 term.
                blur = settings.instance_noise * replicas.normal(ops.shape(real), seed + 1)
                real, fake = real + blur, fake + blur
        if joint:
            # Through D's own input, C would lower Eq. 1 by hiding the anatomy from D.
            conditioning = [ops.stop_gradient(one) for one in conditioning]

        def discriminate(field: Tensor) -> Tensor:
            return self.discriminator([field, *conditioning], training=training)

        def update(names: str | list[str], loss: Tensor, tape: tf.GradientTape) -> Logs:
            return self.apply_gradients(names, loss, tape) if training else {}

        with tf.GradientTape() as tape:
            real_logits, fake_logits = discriminate(real), discriminate(fake)
            loss = self.discriminator_loss(real_logits, fake_logits)  # Eq. 2
        logs = {"loss/discriminator": loss, **update("discriminator", loss, tape)}
        logs["accuracy/real"] = ops.mean(ops.cast(real_logits > 0, "float32"))
        logs["accuracy/fake"] = ops.mean(ops.cast(fake_logits < 0, "float32"))

        with generator_tape:
            adversarial = self.generator_loss(discriminate(fake))
            reconstruction = self.reconstruction_loss(real, fake)
            loss = adversarial + reconstruction  # Eq. 1
        logs |= {"loss/generator_adversarial": adversarial, "loss/generator_l2": reconstruction}
        logs |= update(["generator", "conditioner"] if joint else "generator", loss, generator_tape)

        if self.conditioner and not joint:
            with conditioner_tape:
                loss = self.conditioner_loss(discriminate(real))  # Eq. 3
            logs |= {"loss/conditioner": loss, **update("conditioner", loss, conditioner_tape)}
        if settings.average_decay and training:
            self._update_averages()
        return logs

    def penalty(self, network: keras.Model) -> Tensor:
        form = self.settings.weight_decay_form
        if form == "decoupled" or not self.settings.weight_decay:
            return super().penalty(network)
        kernels = [weight for weight in network.trainable_variables if weight.name == "kernel"]
        squares = sum(ops.sum(ops.square(kernel)) for kernel in kernels)
        weight = self.settings.weight_decay * (0.5 if form == "l2" else 1)
        return super().penalty(network) + weight * squares

    def get_config(self) -> dict[str, Any]:
        config = {"settings": asdict(self.settings), "grids": asdict(self.grids)}
        networks = keras.saving.serialize_keras_object(self.networks)
        return config | networks | {"groups": list(self.groups), "name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "MotionGan":
        config = keras.saving.deserialize_keras_object(config)
        return cls(
            GanSettings(**config.pop("settings")), MotionGrids(**config.pop("grids")), **config
        )

    def _adam(self, rate: float | None) -> keras.Optimizer:
        settings = self.settings
        decay = settings.weight_decay if settings.weight_decay_form == "decoupled" else None
        rate = settings.learning_rate if rate is None else rate
        if settings.cosine_decay:
            rate = keras.optimizers.schedules.CosineDecay(
                rate, settings.shared_steps + settings.steps
            )
        with self.distribute_strategy.scope():
            adam = keras.optimizers.Adam(rate, beta_1=settings.adam_beta1, weight_decay=decay)
        adam.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
        return adam

    def _update_averages(self) -> None:
        for name, average in self.sampler.networks.items():
            for slow, weight in zip(average.weights, self.networks[name].weights, strict=True):
                slow.assign(slow + (1 - self.settings.average_decay) * (weight - slow))


def _copy(network: keras.Model | None) -> keras.Model | None:
    if network is None:
        return None
    copy = keras.models.clone_model(network)
    copy.set_weights(network.get_weights())
    return copy
