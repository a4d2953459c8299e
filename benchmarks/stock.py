"""The baselines: our networks in stock Keras layers, trained as a textbook would."""

from collections.abc import Callable

import keras
import tensorflow as tf
from keras import ops

from cganmotion.gan.layers import ConcatConv3D, PlanarConv3D
from cganmotion.gan.model import MotionGan
from data_tools.training import Tensor, replicas
from data_tools.training.layers import FasterLayer
from data_tools.training.trainer import Logs

KERAS_LOSSES = {
    "landmark_loss": keras.losses.CategoricalCrossentropy(from_logits=True),
    "contour_loss": keras.losses.BinaryCrossentropy(from_logits=True),
}


def probabilities(logits: Tensor) -> Tensor:
    return ops.concatenate([ops.softmax(logits[..., :7]), ops.sigmoid(logits[..., 7:])], axis=-1)


def without(kind: str) -> Callable[[keras.Layer], list[keras.Layer] | None]:
    """Takes out one of our layer classes, and leaves the others' gains."""

    def replace(layer: keras.Layer) -> list[keras.Layer] | None:
        if type(layer).__name__ != kind or not isinstance(layer, FasterLayer):
            return None
        stock = layer.stock_layers()
        if isinstance(layer, ConcatConv3D):
            stock[-1] = PlanarConv3D.from_config(stock[-1].get_config())
        return stock

    return replace


class TextbookGan(MotionGan):
    """Each of the three updates makes the forward passes that it needs."""

    def run_step(self, batch: dict[str, Tensor], seed: Tensor, training: bool) -> Logs:
        real, image = batch["field"], batch["image"]
        noise = replicas.normal((ops.shape(real)[0], self.settings.noise_size), seed)
        if modes := self.settings.paired_modes:
            noise = ops.concatenate([batch["coefficients"], noise[:, modes:]], axis=1)
        blur = self.settings.instance_noise * replicas.normal(ops.shape(real), seed + 1)
        d, g, c = self.networks.values()
        features = c(image, training=True)
        fake = g([noise, *features], training=True)
        with tf.GradientTape() as tape:
            d_loss = self.discriminator_loss(*(d([x + blur, *features]) for x in (real, fake)))
        self.apply_gradients("discriminator", d_loss, tape)
        joint = self.settings.joint_conditioner
        with tf.GradientTape() as tape:
            features = c(image, training=True)
            fake = g([noise, *features], training=True)
            adversarial = self.generator_loss(d([fake + blur, *map(ops.stop_gradient, features)]))
            l2 = self.reconstruction_loss(real, fake)
            g_loss = adversarial + l2
        self.apply_gradients(["generator", "conditioner"] if joint else "generator", g_loss, tape)
        logs = {"discriminator": d_loss, "generator_adversarial": adversarial, "generator_l2": l2}
        if not joint:
            with tf.GradientTape() as tape:
                real_logits = d([real + blur, *c(image, training=True)])
                logs["conditioner"] = self.conditioner_loss(real_logits)
            self.apply_gradients("conditioner", logs["conditioner"], tape)
        return {f"loss/{name}": loss for name, loss in logs.items()}
