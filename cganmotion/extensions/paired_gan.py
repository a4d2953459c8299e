"""Our GAN: the paper's networks and alternating step, with each departure as an override."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from cganmotion.extensions.modes import MIRROR_SIGNS, PatientModes, as_gaussian
from cganmotion.gan.dataset import Example
from cganmotion.gan.ensemble import Sampler
from cganmotion.gan.model import LOGS, MotionGan, step_logs
from cganmotion.settings import GanSettings
from data_tools.motion_records import MotionRecords
from data_tools.training import Tensor, replicas
from data_tools.training.datasets import step_seeds
from data_tools.training.layers import serializable
from data_tools.training.trainer import Batch, Logs

log = logging.getLogger(__name__)

_TO_THE_RIGHT = 4  # What a mean displacement to the right adds to the number of a group.


@serializable
class PairedGan(MotionGan):
    @classmethod
    def implements(cls, settings: GanSettings) -> bool:
        return True

    @property
    def is_joint(self) -> bool:
        return self.settings.joint_conditioner and self.conditioner is not None

    def train_step(self, data: Batch) -> Logs:
        logs = self._joint_step(data) if self.is_joint else super().train_step(data)
        for name, average in self.sampler.networks.items() if self.settings.average_decay else ():
            for slow, weight in zip(average.weights, self.networks[name].weights, strict=True):
                slow.assign(slow + (1 - self.settings.average_decay) * (weight - slow))
        return logs

    def _joint_step(self, data: Batch) -> Logs:
        """D, then G and C together by Eq. 1, since Eq. 3 does not ask C where the motion is."""
        batch, seed = self.begin_step(data)
        real, image = self.augmented(batch, training=True)
        with tf.GradientTape() as generator_tape:
            features = self.condition(image, training=True)
            fake = self.generator([self.noise(batch, seed), *features], training=True)
        # Through D's own input, C would lower Eq. 1 by hiding the anatomy from D.
        features = [ops.stop_gradient(one) for one in features]

        with tf.GradientTape() as discriminator_tape:
            logits = [self.discriminate(field, features, training=True) for field in (real, fake)]
            discriminator_loss = self.discriminator_loss(*logits)
        self.apply_gradients("discriminator", discriminator_loss, discriminator_tape)

        with generator_tape:
            adversarial = self.generator_loss(self.discriminate(fake, features, training=True))
            l2 = self.reconstruction_loss(real, fake)
            generator_loss = adversarial + l2
        self.apply_gradients(["generator", "conditioner"], generator_loss, generator_tape)
        return self.end_step(step_logs(discriminator_loss, adversarial, l2, *logits))

    @property
    def log_names(self) -> list[str]:
        return list(LOGS) if self.is_joint else super().log_names

    def noise(self, batch: Batch, seed: Tensor) -> Tensor:
        """Its first entries describe the field that Eq. 1 compares with."""
        noise, paired = super().noise(batch, seed), self.settings.paired_modes
        return ops.concatenate([batch["coefficients"], noise[:, paired:]], 1) if paired else noise

    def discriminate(self, field: Tensor, features: list[Tensor], training: bool) -> Tensor:
        """With instance noise, which is the same for every field of one step."""
        if self.settings.instance_noise and training:
            seed = step_seeds(self.seed, self.step, 2)[0] + 1
            field += self.settings.instance_noise * replicas.normal(ops.shape(field), seed)
        return super().discriminate(field, features, training)

    def build_sampler(self) -> Sampler:
        """Of copies of C and G, if those are to hold their moving averages."""
        if not self.settings.average_decay:
            return super().build_sampler()
        return Sampler(self.conditioner and _copy(self.conditioner), _copy(self.generator))

    def augmented(self, batch: Batch, training: bool) -> tuple[Tensor, Tensor]:
        if "signs" in batch:
            batch = batch | {"matrix": batch["matrix"] * batch["signs"][:, None]}
        return super().augmented(batch, training)

    def examples(self, records: MotionRecords, patients: Sequence[str]) -> list[Example]:
        """With mirror images, and with the coefficients of each."""
        examples, settings = super().examples(records, patients), self.settings
        if not (settings.paired_modes or settings.mirror):
            return examples
        modes = PatientModes.fit(
            records, tuple(patients), settings.paired_modes or 3, "paired_modes"
        )
        rows = [modes.coefficients[one.patient][one.simulation] for one in examples]
        signs = [np.ones(3, np.float32)] * len(examples)
        if settings.mirror and modes.mirror.size:
            opposite = [group ^ _TO_THE_RIGHT for group in self.groups]
            mirrored = Example.of_groups(records, patients, opposite)
            examples, signs = examples + mirrored, signs + [MIRROR_SIGNS] * len(mirrored)
            rows += [modes.mirrored(modes.coefficients[e.patient][e.simulation]) for e in mirrored]
        elif settings.mirror:
            log.info("These patients' motion is lopsided, so their mirror images are not used.")
        paired = as_gaussian(np.array(rows)) if settings.paired_modes and rows else rows
        return [
            replace(one, extras={"signs": sign, "coefficients": row})
            for one, sign, row in zip(examples, signs, paired, strict=True)
        ]


def _copy(network: keras.Model) -> keras.Model:
    copy = keras.models.clone_model(network)
    copy.set_weights(network.get_weights())
    return copy
