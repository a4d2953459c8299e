"""Sampling from one GAN, and from the trained ensemble by Eq. 4."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from cganmotion.draws import mixture_chunks
from cganmotion.gan.groups import priors
from cganmotion.gan.layers import network_image
from cganmotion.gan.networks import build_conditioner, build_generator
from cganmotion.model import MotionModel, TrainedModel
from cganmotion.runs import GanRun
from cganmotion.settings import GanSettings
from data_tools.geometry import Volume
from data_tools.motion_records import MotionGrids
from data_tools.training import Tensor
from data_tools.training.checkpoints import load_weights
from data_tools.training.layers import FasterLayer, folded, serializable


@serializable
class Sampler(keras.Model):
    """C and G: all that sampling needs. Fields are scaled to [-1, 1]."""

    def __init__(
        self, conditioner: keras.Model | None, generator: keras.Model, **kwargs: Any
    ) -> None:
        super().__init__(**{"name": "sampler"} | kwargs)
        self.conditioner, self.generator = conditioner, generator
        self.built = True

    @property
    def networks(self) -> dict[str, keras.Model]:
        both = {"generator": self.generator, "conditioner": self.conditioner}
        return {name: network for name, network in both.items() if network is not None}

    def condition(self, image: Tensor, training: bool = False) -> list[Tensor]:
        if self.conditioner is None:
            return []
        return keras.tree.flatten(self.conditioner(image, training=training))

    def call(self, inputs: dict[str, Tensor]) -> Tensor:
        """`noise` and `image` have a row for each field."""
        return self.generator([inputs["noise"], *self.condition(inputs.get("image"))])

    def get_config(self) -> dict[str, Any]:
        networks = {"conditioner": self.conditioner, "generator": self.generator}
        return super().get_config() | keras.saving.serialize_keras_object(networks)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Sampler":
        return cls(**keras.saving.deserialize_keras_object(config))


class FoldedSampler:
    """Samples quickly from a sampler's current weights, in mm."""

    def __init__(self, sampler: Sampler, scale_mm: float) -> None:
        self.sampler, self.scale_mm = sampler, scale_mm
        self.generator, self._fold = folded(sampler.generator)
        # Our own layers share one conditioning across a batch. Any others need a copy a row.
        joins = (one for one in self.generator.layers if isinstance(one, keras.layers.Concatenate))
        ours = any(isinstance(one, FasterLayer) for one in self.generator.layers)
        self._shares = ours and not any(joins)
        self._generate = tf.function(self._call, autograph=False, reduce_retracing=True)

    def prepare(self, image: np.ndarray) -> list[Tensor]:
        self._fold()
        return self.sampler.condition(image[None])

    def __call__(self, noise: np.ndarray, conditioning: list[Tensor]) -> Tensor:
        return self._generate(noise, conditioning)

    def _call(self, noise: Tensor, conditioning: list[Tensor]) -> Tensor:
        if not self._shares:
            conditioning = [tf.repeat(one, tf.shape(noise)[0], axis=0) for one in conditioning]
        return self.scale_mm * self.generator([noise, *conditioning])


class Mixture(MotionModel):
    """Eq. 4: each sample comes from member m with probability P(m)."""

    label = "GAN"

    def __init__(
        self,
        samplers: Sequence[Sampler],
        weights: Sequence[float] | np.ndarray,
        settings: GanSettings,
        grids: MotionGrids,
        scale_mm: float,
    ) -> None:
        self.samplers, self.priors = samplers, np.asarray(weights)
        self.settings, self.grids, self.scale_mm = settings, grids, scale_mm
        self.image_size = settings.image_size(grids)
        self._members = [FoldedSampler(sampler, scale_mm) for sampler in samplers]

    def chunks(self, image: Volume, count: int, seed: int) -> Iterator[np.ndarray]:
        resized = network_image(image.array, self.image_size)
        conditionings = [member.prepare(resized) for member in self._members]
        return mixture_chunks(
            lambda member, noise: self._members[member](noise, conditionings[member]),
            self.priors,
            self.settings.noise_size,
            self.grids.field_size,
            count,
            seed,
        )


class Ensemble(Mixture, TrainedModel):
    run: GanRun

    def __init__(self, run: GanRun) -> None:
        settings, samplers = run.settings, []
        for path in run.trained_members():
            conditioner = build_conditioner(settings, run.grids) if settings.conditioned else None
            samplers.append(Sampler(conditioner, build_generator(settings, run.grids)))
            load_weights(samplers[-1], path)
        super().__init__(samplers, priors(run.members), settings, run.grids, run.scale_mm)
        self.run, self.label, self.uses_image = run, settings.label, settings.conditioned
