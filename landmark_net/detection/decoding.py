"""From the class maps to six points."""

import numpy as np

from data_tools.ultrasound.contours import LANDMARKS


def find_peaks(probabilities: np.ndarray, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Points (6, 2) as (x, y), and each one's peak probability, from maps (rows, columns, 7+).

    Section 2.1 takes the maxima. A Gaussian fitted round each places it between the pixels.
    """
    rows, columns, _ = probabilities.shape
    peaks = np.moveaxis(probabilities, -1, 0)[:LANDMARKS].reshape(LANDMARKS, -1).argmax(axis=1)
    (y, x), (dy, dx) = np.divmod(peaks, columns), window(sigma)
    near = (y[:, None] + dy).clip(0, rows - 1), (x[:, None] + dx).clip(0, columns - 1)
    of_class = probabilities[*near, np.arange(LANDMARKS)[:, None]]
    return refined(x, y, of_class, probabilities[*near, LANDMARKS], (rows, columns), sigma)


def window(sigma: float) -> np.ndarray:
    """The rows and columns, from a maximum, of the pixels that place it."""
    reach = max(1, round(sigma))
    return np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1)


def refined(
    x: np.ndarray,
    y: np.ndarray,
    of_class: np.ndarray,
    of_background: np.ndarray,
    shape: tuple[int, int],
    sigma: float,
) -> tuple[np.ndarray, np.ndarray]:
    """`find_peaks`, from the six maxima and the probabilities in the `window` round each."""
    (dy, dx), peaks = window(sigma), of_class[:, of_class.shape[1] // 2]
    near_y, near_x = y[:, None] + dy, x[:, None] + dx
    within = (near_y >= 0) & (near_y < shape[0]) & (near_x >= 0) & (near_x < shape[1])
    of_class = of_class.astype(float) + 1e-30
    # Against the background alone, a class is its own Gaussian even where it overlaps another.
    gaussians = of_class / (of_class + of_background)
    terms = np.column_stack([dx, dy, -(dx**2 + dy**2) / 2, np.ones_like(dx)])
    weights = within * of_class / of_class.max(axis=1, keepdims=True)
    solver = np.linalg.pinv(weights[..., None] * terms)
    fitted = np.einsum("kpn,kn->kp", solver, weights * np.log(gaussians))
    offsets = fitted[:, :2] / np.maximum(fitted[:, 2:3], 1e-9)
    offsets[np.abs(offsets).max(axis=1) > dx.max()] = 0  # No peak there to refine.
    return np.column_stack([x, y]) + offsets, peaks
