"""One measurement a process, since TensorFlow fixes its use of oneDNN when it is imported.

python -m benchmarks.cases CASE SIZE SIDE FOLDER prints the result as JSON.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import stock
from benchmarks.setups import Setup
from cganmotion.evaluation.metrics import NearestErrors
from cganmotion.gan.layers import network_image
from cganmotion.gan.model import MotionGan
from cganmotion.model import CHUNK
from data_tools.sweeps import Sweep
from data_tools.training.layers import in_stock_layers
from data_tools.training.trainer import Trainer
from landmark_net.gan import LandmarkGan
from landmark_net.maps import probabilities

Result = dict[str, Any]
OURS, STOCK = "ours", "stock"
_BUDGET_SECONDS = 3.0


def timed(action: Callable[[], object], least: int = 3) -> float:
    """The median time of calls that fill the budget. The caller warms up."""
    times: list[float] = []
    while len(times) < least or sum(times) < _BUDGET_SECONDS:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def seconds_per_step(model: Trainer, dataset: tf.data.Dataset) -> float:
    """Through `fit`, as users train: the median time between the ends of two steps."""
    ends: list[float] = []

    def on_end(batch: int, logs: object) -> None:
        ends.append(time.perf_counter())
        model.stop_training = len(ends) > 3 and ends[-1] - ends[0] > _BUDGET_SECONDS

    clock = keras.callbacks.LambdaCallback(on_train_batch_end=on_end)
    model.fit(dataset, steps_per_epoch=10**6, callbacks=[clock], shuffle=False, verbose=0)
    return float(np.median(np.diff(ends)))


def from_memory(dataset: tf.data.Dataset) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensors(next(iter(dataset))).repeat()


def _networks(model: Trainer, side: str) -> dict[str, keras.Model]:
    """`side` is ours, stock, or the name of the one layer class of ours to do without."""
    replacement = () if side == STOCK else (stock.without(side),)
    return {name: in_stock_layers(one, *replacement) for name, one in model.networks.items()}


def _step_result(model: Trainer, dataset: tf.data.Dataset, checked: str = "loss") -> Result:
    batches = from_memory(dataset)
    first = model.fit(batches, steps_per_epoch=1, shuffle=False, verbose=0).history
    losses = [first[name][0] for name in sorted(first) if name.startswith(checked)]
    return {"check": losses, "seconds": seconds_per_step(model, batches)}


def motion_step(setup: Setup, side: str) -> Result:
    networks = _networks(MotionGan(setup.gan, setup.grids), side)
    gan = (stock.TextbookGan if side == STOCK else MotionGan)(setup.gan, setup.grids, **networks)
    gan.compile()
    # Dropout draws afresh on each pass, so only D's loss, from the first pass, must be the same.
    return _step_result(gan, setup.dataset(gan), "loss/discriminator")


def landmark_step(setup: Setup, side: str) -> Result:
    networks = _networks(LandmarkGan(setup.landmarks, setup.canvas), side)
    gan = LandmarkGan(setup.landmarks, setup.canvas, **networks)
    gan.compile(**stock.KERAS_LOSSES if side == STOCK else {})
    return _step_result(gan, setup.dataset(gan))


def _cost_of_input(model: Trainer, dataset: tf.data.Dataset) -> Result:
    """Alternates the two ways of feeding, so that drift in the machine's speed hits both."""
    model.compile()
    sources = [from_memory(dataset), dataset]
    memory, disk = np.min([[seconds_per_step(model, one) for one in sources] for _ in "12"], axis=0)
    return {"extra": disk / memory - 1, "step_seconds": disk}


def motion_input(setup: Setup, _: str) -> Result:
    gan = MotionGan(setup.gan, setup.grids)
    return _cost_of_input(gan, setup.dataset(gan))


def landmark_input(setup: Setup, _: str) -> Result:
    gan = LandmarkGan(setup.landmarks, setup.canvas)
    return _cost_of_input(gan, setup.dataset(gan))


def sampling(setup: Setup, side: str) -> Result:
    model, image = setup.motion_model(), setup.motion_records().image("case0")
    if side == OURS:
        first = next(model.chunks(image, CHUNK, seed=0))
        seconds = timed(lambda: sum(map(len, model.chunks(image, setup.samples, seed=0))), least=1)
    else:
        generator, conditioner = map(in_stock_layers, model.samplers[0].networks.values())
        resized = network_image(image.array, model.image_size)[None]
        rng = np.random.default_rng(0).spawn(2)[1]

        def predict(count: int) -> np.ndarray:
            noise = rng.standard_normal((count, setup.gan.noise_size), np.float32)
            features = [np.repeat(one, 50, axis=0) for one in conditioner.predict_on_batch(resized)]
            batches = np.split(noise, count // 50)
            fields = [generator.predict_on_batch([batch, *features]) for batch in batches]
            return model.scale_mm * np.concatenate(fields)

        first = predict(50)
        seconds = timed(lambda: predict(setup.samples), least=1)
    check = first[:4].ravel()[::997].tolist()
    return {"seconds": seconds * 10_000 / setup.samples, "check": check}


def errors(setup: Setup, side: str) -> Result:
    rng, length = np.random.default_rng(0), 3 * setup.grids.field_size**3
    simulated, samples = (rng.standard_normal((n, length), np.float32) for n in (512, 10_000))

    def both() -> list[float]:
        nearest = NearestErrors(simulated)
        for start in range(0, len(samples), CHUNK):
            nearest.add(samples[start : start + CHUNK])
        return [nearest.generalisability, nearest.specificity]

    if side == OURS:
        return {"check": both(), "seconds": timed(both)}
    lengths = [np.vecdot(one, one) for one in (samples, simulated)]
    rmse = np.sqrt((lengths[0][:, None] - 2 * samples @ simulated.T + lengths[1]) * 3 / length)
    check = [float(rmse.min(axis=axis).mean()) for axis in (0, 1)]
    return {"check": check, "seconds": timed(lambda: samples @ simulated.T)}


def detection(setup: Setup, side: str) -> Result:
    detector, size = setup.landmark_model(), setup.canvas.size
    pixels = np.random.default_rng(0).integers(0, 256, (1, size, size), np.uint8)
    if side == OURS:
        run = partial(detector.batch_maps, pixels)
    else:
        network = keras.Model(detector.network.input, probabilities(detector.network.output))
        run = partial(network.predict_on_batch, pixels[..., None] / np.float32(255))
    return {"check": run().ravel()[::4999].tolist(), "seconds": timed(run)}


def frame_rate(setup: Setup, _: str) -> Result:
    detector = setup.landmark_model()
    sweep = Sweep(np.random.default_rng(0).random((1, 512, 512), np.float32), np.full(2, 0.169))
    detector.detect(sweep)
    return {"seconds": timed(lambda: detector.detect(sweep))}


if __name__ == "__main__":
    case, size, side, folder = sys.argv[1:]
    keras.utils.set_random_seed(0)
    print(json.dumps(globals()[case](Setup(size, Path(folder)), side)))
