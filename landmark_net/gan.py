"""The three variants, and the step that alternates between D and S."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from data_tools.nn import Tensor
from data_tools.nn.updates import Trainer, named_weights, precision
from landmark_net import losses
from landmark_net.networks import CLASSES, Detector, Discriminator
from landmark_net.settings import LandmarkSettings

BEST = "best/"


class LandmarkGan(Trainer):
    def __init__(self, settings: LandmarkSettings, size: int) -> None:
        super().__init__(settings.precision, settings.seed)
        self.settings = settings
        with precision(settings.precision):
            self.detector = Detector(settings)
            adversarial = settings.variant == "adversarial"
            self.discriminator = Discriminator(settings, size) if adversarial else None
        self.register(self.detector, self._adam(settings.learning_rate, 0.9))
        if self.discriminator:
            self.register(self.discriminator, self._adam(settings.discriminator_rate, 0.5))
        # The best weights so far travel in the same checkpoint, so the two never disagree.
        self.best = Detector(settings)
        self.best_error_mm = keras.Variable(np.finfo("float32").max, trainable=False)
        self.best_peak = keras.Variable(0.0, trainable=False)

    def train_step(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """`batch` has `image`, `landmarks` and, except for the baseline, `contour`."""
        settings, image = self.settings, batch["image"]
        with tf.GradientTape() as tape:
            # With classes first, a CPU takes their softmax along whole rows at once.
            logits = ops.moveaxis(self.detector(image, training=True), -1, 1)
            if settings.variant != "baseline":
                logits, contour_logits = ops.split(logits, [CLASSES], axis=1)
                contour_logits = ops.reshape(contour_logits, image.shape)
            results = {"loss/landmarks": losses.landmark_loss(batch["landmarks"], logits)}
            total = results["loss/landmarks"]
            if settings.variant != "baseline":
                results["loss/contour"] = losses.contour_loss(batch["contour"], contour_logits)
                total += settings.contour_weight * results["loss/contour"]
            if self.discriminator:
                contour = ops.sigmoid(contour_logits)
                with tape.stop_recording():
                    results |= self.update_discriminator(image, batch["contour"], contour)
                verdict = self.discriminator(image, contour, training=True)
                results["loss/adversarial"] = losses.adversarial_loss(verdict)
                total += self.adversarial_weight() * results["loss/adversarial"]  # Eq. 5
        self.descend(self.detector, total, tape)
        return results

    def adversarial_weight(self) -> Tensor:
        """At full weight from the start, D's gradient can drown the landmarks' in a short run."""
        ramp = self.settings.adversarial_ramp * self.settings.steps
        step = ops.cast(self.optimizers["detector"].iterations, "float32")
        return self.settings.adversarial_weight * (ops.minimum(step / ramp, 1) ** 3 if ramp else 1)

    def update_discriminator(self, image: Tensor, real: Tensor, fake: Tensor) -> dict[str, Tensor]:
        network = self.networks["discriminator"]
        with tf.GradientTape() as tape:
            verdicts = [network(image, contour, training=True) for contour in (real, fake)]
            loss = losses.discriminator_loss(*verdicts)
        self.descend(network, loss, tape)
        return {"loss/discriminator": loss}

    def keep_if_best(self, error_mm: float, typical_peak: float) -> None:
        if error_mm < float(self.best_error_mm.numpy()):
            self.best_error_mm.assign(error_mm)
            self.best_peak.assign(typical_peak)
            self.best.set_weights(self.detector.get_weights())

    def state(self) -> dict[str, Any]:
        best = {BEST + name: weight for name, weight in named_weights(self.best).items()}
        best |= {BEST + "error_mm": self.best_error_mm, BEST + "peak": self.best_peak}
        return super().state() | best

    def _adam(self, rate: float, beta_1: float) -> keras.optimizers.Adam:
        schedule = keras.optimizers.schedules.CosineDecay(rate, self.settings.steps)
        return keras.optimizers.Adam(schedule, beta_1=beta_1)
