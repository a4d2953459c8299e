"""Sampling from the trained ensemble by Eq. 4."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from cganmotion.batches import network_image
from cganmotion.gan import Sampler
from cganmotion.groups import Member, priors
from cganmotion.model import TrainedModel, chunk_sizes
from cganmotion.settings import GanSettings
from data_tools.checkpoints import CHECKPOINT, restore
from data_tools.errors import Problems
from data_tools.geometry import Volume
from data_tools.runs import Run

KIND = "cgan"
_BATCH = 64


def members_of(run: Run) -> list[Member]:
    return [Member(**member) for member in run.model["members"]]


class Ensemble(TrainedModel):
    def _load(self) -> None:
        self.settings = self.run.settings_as(GanSettings)
        self.label = "Ensemble" if self.settings.ensemble else "Single GAN"
        if not self.settings.conditioned:
            self.label = f"Unconditioned {self.label[0].lower()}{self.label[1:]}"
        self.image_size = int(self.run.model["image_size"])
        self.scale_mm = float(self.run.model["scale_mm"])
        members, problems = members_of(self.run), Problems()
        self.priors = priors(members)
        self.samplers = [Sampler(self.settings, self.grids.field_size) for _ in members]
        prefix = "average/" if self.settings.average_decay else ""
        for member, sampler in zip(members, self.samplers, strict=True):
            with problems.gather():
                self.run.require_trained(self.run.folder / member.name)
                restore(self.run.folder / member.name / CHECKPOINT, sampler.named_weights(prefix))
        problems.raise_if_any()
        rows = tf.TensorSpec((None, self.settings.noise_size))
        self._generators = [
            tf.function(
                lambda noise, conditioning, g=one.generator: self.scale_mm * g(noise, conditioning),
                input_signature=[rows, self._conditioning_spec(one)],
                autograph=False,
            )
            for one in self.samplers
        ]

    def chunks(self, image: Volume, count: int, seed: int) -> Iterator[np.ndarray]:
        """Eq. 4: each sample comes from member m with probability P(m)."""
        seen = network_image(image.array, self.image_size)[None]
        conditionings = [sampler.condition(seen) for sampler in self.samplers]
        member_rng, noise_rng = np.random.default_rng(seed).spawn(2)
        for size in chunk_sizes(count):
            chosen = member_rng.choice(len(self.priors), size, p=self.priors)
            noise = noise_rng.standard_normal((size, self.settings.noise_size), np.float32)
            fields = np.empty((size, *[self.grids.field_size] * 3, 3), np.float32)
            for member, generate in enumerate(self._generators):
                own = np.flatnonzero(chosen == member)
                for start in range(0, len(own), _BATCH):
                    rows = own[start : start + _BATCH]
                    fields[rows] = generate(noise[rows], conditionings[member])
            yield fields

    def _conditioning_spec(self, sampler: Sampler) -> list[tf.TensorSpec]:
        if not sampler.conditioner:
            return []
        channels = sampler.conditioner.third.channels
        return [tf.TensorSpec((1, n, n, n, channels)) for n in sampler.conditioner.sizes]
