"""The three variants, and the step that alternates between D and S."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from data_tools.errors import InputError
from data_tools.sweeps import Sweep
from data_tools.training import Tensor
from data_tools.training.layers import precision, seeded, serializable
from data_tools.training.trainer import Logs, Trainer
from data_tools.ultrasound.canvas import Canvas
from data_tools.ultrasound.records import UltrasoundRecords
from landmark_net import losses
from landmark_net.dataset import landmark_dataset
from landmark_net.decoding import CLASSES
from landmark_net.inference import Detection, FrameDetector
from landmark_net.maps import keras_maps, probabilities
from landmark_net.networks import build_detector, build_discriminator
from landmark_net.runs import split_of
from landmark_net.settings import LandmarkSettings
from landmark_net.targets import contour_targets, landmark_targets

Loss = Callable[..., Tensor]


@serializable
class LandmarkGan(Trainer):
    """Networks that are not given are the paper's. Theirs must take and give what those do."""

    def __init__(
        self,
        settings: LandmarkSettings,
        canvas: Canvas,
        *,
        detector: keras.Model | None = None,
        discriminator: keras.Model | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__([settings.seed], **kwargs)
        self.settings, self.canvas = settings, canvas
        rng = np.random.default_rng(self.seed)
        with precision(settings.precision):
            self.detector = detector or seeded(build_detector(settings, canvas.size), rng)
            self.discriminator = discriminator
            if settings.variant == "adversarial" and discriminator is None:
                self.discriminator = seeded(build_discriminator(settings, canvas.size), rng)
        self.frame_detector = FrameDetector(
            keras_maps(self.detector, canvas.size), canvas, settings.sigma_mm
        )

    @property
    def networks(self) -> dict[str, keras.Model]:
        adversary = {"discriminator": self.discriminator} if self.discriminator else {}
        return {"detector": self.detector} | adversary

    def compile(
        self,
        detector_optimizer: keras.Optimizer | str | None = None,
        discriminator_optimizer: keras.Optimizer | str | None = None,
        landmark_loss: Loss | None = None,
        contour_loss: Loss | None = None,
        discriminator_loss: Loss | None = None,
        adversarial_loss: Loss | None = None,
        **kwargs: Any,
    ) -> None:
        """What is not given is the paper's. `losses` shows what each loss is called with."""
        given = {name: value for name, value in locals().items() if name.endswith(("zer", "loss"))}
        self.landmark_loss = landmark_loss or losses.landmark_loss
        self.contour_loss = contour_loss or losses.contour_loss
        self.discriminator_loss = discriminator_loss or losses.discriminator_loss
        self.adversarial_loss = adversarial_loss or losses.adversarial_loss
        settings = self.settings
        optimizers = {
            "detector": detector_optimizer or self._adam(settings.learning_rate, 0.9),
            "discriminator": discriminator_optimizer
            or self._adam(settings.discriminator_rate, 0.5),
        }
        logs = ["loss/landmarks"] + ([] if settings.variant == "baseline" else ["loss/contour"])
        logs += ["loss/discriminator", "loss/adversarial"] if self.discriminator else []
        self.compile_networks(optimizers, logs, given, **kwargs)

    def dataset(
        self, records: UltrasoundRecords, patients: Sequence[str] | None = None
    ) -> tf.data.Dataset:
        """Endless batches from the current step on; by default, of the training patients."""
        if records.canvas != self.canvas:
            raise InputError(f"{records.folder}: has {records.canvas}, not {self.canvas}.")
        if self.settings.sigma_mm < 0.5 * self.canvas.spacing_mm:
            raise InputError(f"--sigma_mm={self.settings.sigma_mm}: is under half a pixel.")
        patients = split_of(records, self.settings)["train"] if patients is None else patients
        return landmark_dataset(
            records, records.frames(patients), self.settings, int(self.step.numpy())
        )

    def detect(self, sweep: Sweep, frame: int = 0) -> Detection:
        """With the current weights."""
        return self.frame_detector.detect(sweep, frame)

    def call(self, inputs: Tensor | dict[str, Tensor]) -> Tensor:
        """From images, or a batch that has them, to maps: seven classes, then any contour."""
        return probabilities(self.detector(inputs["image"] if isinstance(inputs, dict) else inputs))

    def run_step(self, batch: dict[str, Tensor], seed: Tensor, training: bool) -> Logs:
        """`batch` has `image`, `points` and, except for the baseline, `outline`."""
        settings, image, size = self.settings, batch["image"], self.canvas.size
        sigma, multitask = (
            settings.sigma_mm / self.canvas.spacing_mm,
            settings.variant != "baseline",
        )
        scale = 1 if settings.loss_per == "pixel" else losses.per_landmark(size, sigma)
        classes = landmark_targets(batch["points"], size, sigma)
        contour = contour_targets(batch["outline"], size, sigma) if multitask else None
        with tf.GradientTape() as tape:
            logits = self.detector(image, training=training)
            if multitask:
                # Split with the classes first, the order that the loss takes them in anyway.
                parts = ops.split(ops.moveaxis(logits, -1, 1), [CLASSES], axis=1)
                logits, contour_logits = (
                    ops.moveaxis(parts[0], 1, -1),
                    ops.reshape(parts[1], (-1, size, size, 1)),
                )
            logs = {"loss/landmarks": (loss := scale * self.landmark_loss(classes, logits))}
            if multitask:
                logs["loss/contour"] = scale * self.contour_loss(contour, contour_logits)
                loss += settings.contour_weight * logs["loss/contour"]
            if self.discriminator:
                predicted = ops.sigmoid(contour_logits)
                with tape.stop_recording():
                    logs |= self._discriminator_step(image, contour, predicted, training)
                fake_logits = self.discriminator([image, predicted], training=training)
                logs["loss/adversarial"] = self.adversarial_loss(fake_logits)
                loss += self.adversarial_weight() * logs["loss/adversarial"]  # Eq. 5
        return logs | (self.apply_gradients("detector", loss, tape) if training else {})

    def adversarial_weight(self) -> Tensor:
        """At full weight from the start, D's gradient can drown the landmarks' in a short run."""
        ramp = self.settings.adversarial_ramp * self.settings.steps
        step = ops.cast(self.step, "float32")
        return self.settings.adversarial_weight * (ops.minimum(step / ramp, 1) ** 3 if ramp else 1)

    def get_config(self) -> dict[str, Any]:
        config = {"settings": asdict(self.settings), "canvas": asdict(self.canvas)}
        return config | keras.saving.serialize_keras_object(self.networks) | {"name": self.name}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "LandmarkGan":
        config = keras.saving.deserialize_keras_object(config)
        return cls(
            LandmarkSettings(**config.pop("settings")), Canvas(**config.pop("canvas")), **config
        )

    def _discriminator_step(
        self, image: Tensor, real: Tensor, fake: Tensor, training: bool
    ) -> Logs:
        with tf.GradientTape() as tape:
            logits = [
                self.networks["discriminator"]([image, one], training=training)
                for one in (real, fake)
            ]
            loss = self.discriminator_loss(*logits)  # Eq. 3
        logs = self.apply_gradients("discriminator", loss, tape) if training else {}
        return logs | {"loss/discriminator": loss}

    def _adam(self, rate: float, beta_1: float) -> keras.Optimizer:
        schedule = keras.optimizers.schedules.CosineDecay(rate, self.settings.steps)
        with self.distribute_strategy.scope():
            return keras.optimizers.Adam(schedule, beta_1=beta_1)
