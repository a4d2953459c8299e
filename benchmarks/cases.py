"""One side of one comparison, in its own process, since TensorFlow fixes its use of oneDNN.

python -m benchmarks.cases CASE SIZE SIDE FOLDER prints numbers by which the sides are checked
against each other. Then it prints a time in seconds for each line that it reads.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import stock
from benchmarks.newton import newton
from benchmarks.setups import Setup
from cganmotion.evaluation.metrics import NearestErrors
from cganmotion.gan.layers import network_image
from cganmotion.gan.model import MotionGan
from cganmotion.model import CHUNK
from data_tools.simulation import statics
from data_tools.sweeps import Sweep
from data_tools.training.export import to_onnx
from data_tools.training.frozen import onnx_runner
from data_tools.training.layers import in_stock_layers
from data_tools.training.trainer import Trainer
from landmark_net.gan import LandmarkGan

OURS, STOCK = "ours", "stock"
_ROUND_SECONDS = 0.4


@dataclass(frozen=True)
class Side:
    check: list[float]
    seconds: Callable[[], float]


def timed(action: Callable[[], object]) -> float:
    """The median time of the calls that fill one round. The caller warms up."""
    times: list[float] = []
    while sum(times) < _ROUND_SECONDS:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def seconds_per_step(model: Trainer, dataset: tf.data.Dataset, least: int = 1) -> float:
    """Through `fit`, as users train: the median of the steps that fill one round."""
    ends: list[float] = []

    def on_end(batch: int, logs: object) -> None:
        ends.append(time.perf_counter())
        model.stop_training = len(ends) > least and ends[-1] - ends[0] > _ROUND_SECONDS

    def on_begin(batch: int, logs: object) -> None:
        if not batch:
            ends.append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(on_train_batch_begin=on_begin, on_train_batch_end=on_end)
    model.fit(dataset, steps_per_epoch=10**6, callbacks=[clock], shuffle=False, verbose=0)
    return float(np.median(np.diff(ends)))


def from_memory(dataset: tf.data.Dataset) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensors(next(iter(dataset))).repeat()


def _networks(model: Trainer, side: str) -> dict[str, keras.Model]:
    """`side` is ours, stock, or the name of the one layer class of ours to do without."""
    replacement = () if side == STOCK else (stock.without(side),)
    return {name: in_stock_layers(one, *replacement) for name, one in model.networks.items()}


def _steps(model: Trainer, dataset: tf.data.Dataset, checked: str = "loss") -> Side:
    batches = from_memory(dataset)
    first = model.fit(batches, steps_per_epoch=1, shuffle=False, verbose=0).history
    losses = [first[name][0] for name in sorted(first) if name.startswith(checked)]
    return Side(losses, partial(seconds_per_step, model, batches))


def motion_step(setup: Setup, side: str) -> Side:
    networks = _networks(MotionGan(setup.gan, setup.grids), side)
    gan = (stock.TextbookGan if side == STOCK else MotionGan)(setup.gan, setup.grids, **networks)
    gan.compile()
    # Dropout draws afresh on each pass, so only D's loss, from the first pass, must be the same.
    return _steps(gan, setup.dataset(gan), "loss/discriminator")


def landmark_step(setup: Setup, side: str) -> Side:
    networks = _networks(LandmarkGan(setup.landmarks, setup.canvas), side)
    gan = LandmarkGan(setup.landmarks, setup.canvas, **networks)
    gan.compile(**stock.KERAS_LOSSES if side == STOCK else {})
    return _steps(gan, setup.dataset(gan))


def _fed(model: MotionGan | LandmarkGan, setup: Setup, side: str) -> Side:
    """Our step fed from disk, or else from memory."""
    model.compile()
    dataset = setup.dataset(model)
    dataset = dataset if side == OURS else from_memory(dataset)
    first = model.fit(dataset, steps_per_epoch=1, shuffle=False, verbose=0).history
    return Side(first["loss/discriminator"], partial(seconds_per_step, model, dataset, least=8))


def motion_input(setup: Setup, side: str) -> Side:
    return _fed(MotionGan(setup.gan, setup.grids), setup, side)


def landmark_input(setup: Setup, side: str) -> Side:
    return _fed(LandmarkGan(setup.landmarks, setup.canvas), setup, side)


def sampling(setup: Setup, side: str) -> Side:
    model, image = setup.motion_model(), setup.motion_records().image("case0")
    if side == OURS:

        def sample() -> np.ndarray:
            return next(model.chunks(image, CHUNK, seed=0))
    else:
        generator, conditioner = map(in_stock_layers, model.samplers[0].networks.values())

        def sample() -> np.ndarray:
            rng = np.random.default_rng(0).spawn(2)[1]
            noise = rng.standard_normal((CHUNK, setup.gan.noise_size), np.float32)
            resized = network_image(image.array, model.image_size)[None]
            features = [np.repeat(one, 64, axis=0) for one in conditioner.predict_on_batch(resized)]
            batches = np.split(noise, CHUNK // 64)
            fields = [generator.predict_on_batch([batch, *features]) for batch in batches]
            return model.scale_mm * np.concatenate(fields)

    return Side(sample()[:4].ravel()[::997].tolist(), partial(timed, sample))


def errors(setup: Setup, side: str) -> Side:
    rng, length = np.random.default_rng(0), 3 * setup.grids.field_size**3
    simulated, samples = (rng.standard_normal((n, length), np.float32) for n in (512, 10_000))

    def both() -> list[float]:
        nearest = NearestErrors(simulated)
        for start in range(0, len(samples), CHUNK):
            nearest.add(samples[start : start + CHUNK])
        return [nearest.generalisability, nearest.specificity]

    if side == OURS:
        return Side(both(), partial(timed, both))
    lengths = [np.vecdot(one, one) for one in (samples, simulated)]
    rmse = np.sqrt((lengths[0][:, None] - 2 * samples @ simulated.T + lengths[1]) * 3 / length)
    check = [float(rmse.min(axis=axis).mean()) for axis in (0, 1)]
    return Side(check, partial(timed, lambda: samples @ simulated.T))


def detection(setup: Setup, side: str) -> Side:
    """`side` may also be onnx: the stock network as it is, in ONNX Runtime."""
    detector, size = setup.landmark_model(), setup.canvas.size
    pixels = np.random.default_rng(0).integers(0, 256, (1, size, size), np.uint8)
    run: Callable[[], Any] = partial(detector.batch_maps, pixels)
    if side != OURS:
        logits, image = detector.network.output, pixels[..., None] / np.float32(255)
        network = keras.Model(detector.network.input, stock.probabilities(logits))
        run = partial(network.predict_on_batch, image)
        if side == "onnx":
            function = tf.function(network, [tf.TensorSpec(image.shape)], autograph=False)
            run = partial(onnx_runner(to_onnx(function)), image)
    return Side(np.ravel(run())[::4999].tolist(), partial(timed, run))


def frame_rate(setup: Setup, _: str) -> Side:
    detector = setup.landmark_model()
    sweep = Sweep(np.random.default_rng(0).random((1, 512, 512), np.float32), np.full(2, 0.169))
    detector.detect(sweep)
    return Side([], partial(timed, lambda: detector.detect(sweep)))


def solve(setup: Setup, side: str) -> Side:
    """Eight loads on one mesh, as `simulate_motion` meets them."""
    problems, solver = setup.problems(), statics.solve if side == OURS else newton

    def seconds() -> float:
        return timed(lambda: list(map(solver, problems))) / len(problems)

    return Side(np.abs(solver(problems[0])).mean(axis=0).tolist(), seconds)


if __name__ == "__main__":
    case, size, name, folder = sys.argv[1:]
    keras.utils.set_random_seed(0)
    side = globals()[case](Setup(size, Path(folder)), name)
    print(json.dumps(side.check), flush=True)
    for _ in sys.stdin:
        print(side.seconds(), flush=True)
