"""Beyond the paper: a U-Net predicts a patient's mean field and a few modes from the MR."""

from collections.abc import Iterator

import keras
import numpy as np
from keras import ops

from cganmotion.batches import network_image
from cganmotion.convolutions import resize3d
from cganmotion.layers import Conv
from cganmotion.model import TrainedModel, chunk_sizes
from cganmotion.networks import level_sizes
from cganmotion.pca import combinations
from cganmotion.settings import BasisSettings
from data_tools.checkpoints import CHECKPOINT, load_arrays, restore
from data_tools.geometry import Volume
from data_tools.nn import Tensor
from data_tools.nn.updates import named_weights

KIND = "basis"
POPULATION = "population.npz"
NETWORK = "network"


class BasisNet(keras.Model):
    """From the MR on the field's grid to the patient's departure from the average basis.

    A basis is (X, Y, Z, 3 (1 + modes)): the mean's vector, then each mode's, in mm.
    """

    def __init__(self, settings: BasisSettings, size: int) -> None:
        super().__init__(name="basis")
        self.sizes = level_sizes(size)
        self.coordinates = np.moveaxis(np.indices((size,) * 3, "float32"), 0, -1) * 2 / size - 1
        one, two, four = (settings.channels * 2**level for level in range(3))
        shapes = [(4, one), (one, two), (two, two), (two, four), (four, four)]
        shapes += [(four + two, two), (two + one, one)]
        self.convs = [Conv(*s, normalise=True, name=f"conv{i}") for i, s in enumerate(shapes)]
        outputs = 3 * (1 + settings.modes)
        self.head = Conv(one, outputs, normalise=False, name="head", initializer="zeros")
        self.built = True

    def call(self, image: Tensor, training: bool = False) -> Tensor:
        def conv(index: int, x: Tensor) -> Tensor:
            return ops.relu(self.convs[index](x, training=training))

        place = ops.zeros_like(image) + self.coordinates
        fine = conv(0, ops.concatenate([image, place], axis=-1))
        middle = conv(2, conv(1, resize3d(fine, self.sizes[1])))
        x = conv(4, conv(3, resize3d(middle, self.sizes[2])))
        x = conv(5, ops.concatenate([resize3d(x, self.sizes[1]), middle], axis=-1))
        return self.head(conv(6, ops.concatenate([resize3d(x, self.sizes[0]), fine], axis=-1)))


class BasisModel(TrainedModel):
    """Combines the predicted modes with the coefficients of a random training simulation."""

    label = "Basis model"

    def _load(self) -> None:
        self.run.require_trained(self.run.folder / NETWORK)
        self.network = BasisNet(self.run.settings_as(BasisSettings), self.grids.field_size)
        restore(self.run.folder / NETWORK / CHECKPOINT, named_weights(self.network))
        population = load_arrays(self.run.folder / POPULATION, "average", "coefficients", "mirror")
        self.average, self.coefficients, self.mirror = population.values()

    def stacked_basis(self, seen: Tensor) -> Tensor:
        """For (1, X, Y, Z, 1). A symmetric population gives a second opinion, from the mirror."""
        basis = self.average + self.network(seen)
        if not self.mirror.size:
            return basis
        other = ops.flip(self.average + self.network(ops.flip(seen, 1)), 1)
        return (basis + ops.matmul(other, self.mirror)) / 2

    def basis(self, image: Volume) -> np.ndarray:
        """(1 + modes, X, Y, Z, 3): the mean, then the modes."""
        basis = self.stacked_basis(network_image(image.array, self.grids.field_size)[None]).numpy()
        return np.moveaxis(basis.reshape(*basis.shape[1:4], -1, 3), 3, 0)

    def chunks(self, image: Volume, count: int, seed: int) -> Iterator[np.ndarray]:
        basis, rng = self.basis(image), np.random.default_rng(seed)
        mean, modes = basis[0], np.ascontiguousarray(basis[1:])
        for size in chunk_sizes(count):
            yield combinations(mean, modes, rng.choice(self.coefficients, size))
