"""Section 4's two errors."""

import numpy as np


class NearestErrors:
    """Takes generated fields a chunk at a time, and compares them with a patient's simulations.

    RMSE is the root of the mean squared vector length over the grid.
    """

    def __init__(self, simulated: np.ndarray) -> None:
        self.simulated = simulated.reshape(len(simulated), -1).astype(np.float32, copy=False)
        self.points = self.simulated.shape[1] // 3
        self.lengths = np.vecdot(self.simulated, self.simulated)
        self.nearest_sample = np.full(len(simulated), np.inf)
        self.nearest_simulation: list[np.ndarray] = []

    def add(self, samples: np.ndarray) -> None:
        flat = samples.reshape(len(samples), -1)
        # |a - b|^2 = |a|^2 - 2 a.b + |b|^2 makes every pair one matrix product.
        squares = flat @ self.simulated.T
        squares *= -2
        squares += self.lengths
        squares += np.vecdot(flat, flat)[:, None]
        self.nearest_sample = np.minimum(self.nearest_sample, squares.min(axis=0))
        self.nearest_simulation.append(squares.min(axis=1))

    @property
    def generalisability(self) -> float:
        """The mean RMSE from each simulation to its nearest sample."""
        return self._mean_rmse(self.nearest_sample)

    @property
    def specificity(self) -> float:
        """The mean RMSE from each sample to its nearest simulation."""
        return self._mean_rmse(np.concatenate(self.nearest_simulation))

    def _mean_rmse(self, squares: np.ndarray) -> float:
        return float(np.sqrt(np.maximum(squares, 0) / self.points).mean())


def rms_length(vectors: np.ndarray) -> float:
    return float(np.sqrt(np.square(vectors).sum(axis=-1).mean()))
