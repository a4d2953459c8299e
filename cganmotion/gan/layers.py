"""Section 2's layers that Keras lacks. Volumes are (batch, X, Y, Z, channels)."""

from typing import Any

import keras
import numpy as np
from keras import ops

from data_tools.training import Tensor, replicas
from data_tools.training.layers import serializable

Shape = tuple[int | None, ...]


@serializable
class Resizing3D(keras.Layer):
    """Trilinear resizing of a cube that keeps its physical extent, averaging as it shrinks."""

    def __init__(self, size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size = size

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], *[self.size] * 3, input_shape[-1])

    def call(self, x: Tensor) -> Tensor:
        _, old, _, _, channels = x.shape
        if old == self.size:
            return x
        weights = resize_matrix(old, self.size)
        along = ops.cast(weights, x.dtype)
        along_last = ops.cast(np.kron(weights.T, np.eye(channels, dtype="float32")), x.dtype)
        x = ops.matmul(along, ops.reshape(x, (-1, old, old * old * channels)))
        x = ops.matmul(along, ops.reshape(x, (-1, old, old * channels)))
        x = ops.matmul(ops.reshape(x, (-1, old * channels)), along_last)
        return ops.reshape(x, (-1, *[self.size] * 3, channels))

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"size": self.size}


def resize_matrix(old: int, new: int) -> np.ndarray:
    """(new, old): each new voxel is the mean of a box, at least one old voxel wide."""
    half = max(old / new, 1) / 2
    centres, edges = (np.arange(new)[:, None] + 0.5) * old / new, np.arange(old)
    overlap = np.clip(
        np.minimum(centres + half, edges + 1) - np.maximum(centres - half, edges), 0, 1
    )
    return (overlap / overlap.sum(axis=1, keepdims=True)).astype("float32")


def network_image(image: np.ndarray, size: int) -> np.ndarray:
    """A prepared MR as a network sees it: (size, size, size, 1), with unit variance again."""
    if len(image) != size:
        weights = resize_matrix(len(image), size)
        image = np.einsum("ai,bj,ck,ijk->abc", weights, weights, weights, image, optimize=True)
        image = (image - image.mean()) / image.std()
    return np.ascontiguousarray(image[..., None], np.float32)


@serializable
class MinibatchDiscrimination(keras.Layer):
    """Appends o_k(x_i) = sum over j != i of exp(-|M_ik - M_jk|_1), with M = x T."""

    def __init__(
        self, kernels: int, dimensions: int, dtype: Any = "float32", **kwargs: Any
    ) -> None:
        super().__init__(dtype=dtype, **kwargs)
        self.kernels, self.dimensions = kernels, dimensions

    def build(self, input_shape: tuple[int, int]) -> None:
        features = input_shape[-1]
        # Any larger, and every exp(-L1) starts at zero, and its gradient with it.
        small = 4 / (self.dimensions * features**0.5)
        self.kernel_initializer = keras.initializers.RandomNormal(stddev=small)
        shape = (features, self.kernels, self.dimensions)
        self.kernel = self.add_weight(shape, self.kernel_initializer, name="kernel")

    def compute_output_shape(self, input_shape: tuple[int, int]) -> Shape:
        return (input_shape[0], input_shape[1] + self.kernels)

    def call(self, features: Tensor) -> Tensor:
        rows = ops.einsum("bf,fkd->bkd", features, self.kernel)
        distances = ops.sum(ops.abs(rows[:, None] - replicas.gather(rows)[None]), axis=-1)
        closeness = ops.sum(ops.exp(-distances), axis=1) - 1  # Less each sample's own exp(0).
        return ops.concatenate([features, closeness], axis=-1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"kernels": self.kernels, "dimensions": self.dimensions}
