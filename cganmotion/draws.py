"""The random choices behind each model's samples, whichever runtime computes the fields."""

from collections.abc import Callable, Iterator

import numpy as np

from cganmotion.model import chunk_sizes

_BATCH = 64


def mixture_chunks(
    generate: Callable[[int, np.ndarray], np.ndarray],
    priors: np.ndarray,
    noise_size: int,
    field_size: int,
    count: int,
    seed: int,
) -> Iterator[np.ndarray]:
    """Eq. 4: each sample comes from member m with probability P(m), by `generate(m, noise)`."""
    member_rng, noise_rng = np.random.default_rng(seed).spawn(2)
    for size in chunk_sizes(count):
        chosen = member_rng.choice(len(priors), size, p=priors)
        noise = noise_rng.standard_normal((size, noise_size), np.float32)
        fields = np.empty((size, *[field_size] * 3, 3), np.float32)
        for member in range(len(priors)):
            drawn = np.flatnonzero(chosen == member)
            for start in range(0, len(drawn), _BATCH):
                rows = drawn[start : start + _BATCH]
                fields[rows] = generate(member, noise[rows])
        yield fields


def coefficient_chunks(
    coefficients: np.ndarray, bandwidth: float, count: int, seed: int
) -> Iterator[np.ndarray]:
    """Those of random training simulations, blurred so that no sample repeats another."""
    rng = np.random.default_rng(seed)
    (blur_rng,) = rng.spawn(1)
    for size in chunk_sizes(count):
        drawn = rng.choice(coefficients, size)
        blur = bandwidth * blur_rng.standard_normal(drawn.shape)
        yield ((drawn + blur) / np.hypot(1, bandwidth)).astype(np.float32)
