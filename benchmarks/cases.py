"""One measurement a process, since TensorFlow fixes its use of oneDNN when it is imported.

python -m benchmarks.cases CASE SIZE ours|stock FOLDER prints the result as JSON.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import stock_landmarks, stock_motion
from benchmarks.setups import Setup
from cganmotion.batches import network_image
from cganmotion.gan import MotionGan
from cganmotion.metrics import NearestErrors
from cganmotion.model import CHUNK
from data_tools.nn.export import onnx_runner, to_onnx
from data_tools.nn.loop import Batch, compiled_step, prefetched
from data_tools.sweeps import Sweep
from landmark_net.gan import LandmarkGan
from landmark_net.inference import maps_function
from landmark_net.networks import Detector

Result = dict[str, Any]
_BUDGET_SECONDS = 3.0


def timed(action: Callable[[], object], least: int = 2) -> float:
    """The median time of calls that fill the budget. The caller warms up."""
    times: list[float] = []
    while len(times) < least or sum(times) < _BUDGET_SECONDS:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def _step_result(step: Any, batch: Batch) -> Result:
    losses = {name: float(value) for name, value in step(batch).items() if "loss" in name}
    seconds = timed(lambda: [float(value) for value in step(batch).values()])
    graph = step.get_concrete_function(batch).graph
    return {
        "seconds": seconds,
        "check": [losses[n] for n in sorted(losses)],
        "flops": _flops(graph),
    }


def _flops(graph: tf.Graph) -> float:
    """Of the convolutions and their gradients, which is nearly all of the arithmetic."""
    total = 0
    for op in graph.get_operations():
        if op.type.startswith(("Conv2D", "Conv3D")) and op.outputs[0].consumers():
            kernel = op.outputs[0] if "Filter" in op.type else op.inputs[1]
            produced = op.inputs[2] if "Backprop" in op.type else op.outputs[0]
            total += 2 * math.prod(kernel.shape) * math.prod(produced.shape[:-1])
    return total


def motion_step(setup: Setup, ours: bool) -> Result:
    def build(dropout: bool) -> Any:
        settings = setup.gan
        if not dropout:
            settings = replace(settings, conditioner_dropout=0.0, generator_dropout=0.0)
        gan = MotionGan(settings, setup.grids.field_size)
        sizes = (batch["image"].shape[1], setup.grids.field_size)
        return compiled_step(gan) if ours else stock_motion.stock_step(gan, *sizes)

    batch = setup.motion_batches()(0)
    # The two draw their dropout masks differently, so their numbers are compared without it.
    losses = {name: float(value) for name, value in build(False)(batch).items() if "loss" in name}
    return _step_result(build(True), batch) | {"check": [losses[name] for name in sorted(losses)]}


def landmark_step(setup: Setup, ours: bool) -> Result:
    gan, size = LandmarkGan(setup.landmarks, setup.canvas.size), setup.canvas.size
    step = compiled_step(gan) if ours else stock_landmarks.stock_step(gan, size)
    return _step_result(step, setup.landmark_batches()(0))


def _waiting(step: Any, batch_at: Callable[[int], Batch]) -> Result:
    """Alternates the two ways of feeding, so that drift in the machine's speed hits both."""
    batch = batch_at(0)
    step(batch)
    count = max(2, round(1.0 / timed(lambda: step(batch), least=1)))
    totals, blocked = {"memory": 0.0, "disk": 0.0}, 0.0
    for _ in range(3 if count > 2 else 1):
        for source, batches in (
            ("memory", iter([batch] * (count + 1))),
            ("disk", prefetched(batch_at, range(count + 1))),
        ):
            step(next(batches))
            start = time.perf_counter()
            for _ in range(count):
                asked = time.perf_counter()
                coming = next(batches)
                blocked += (time.perf_counter() - asked) * (source == "disk")
                step(coming)
            totals[source] += time.perf_counter() - start
    return {"extra": totals["disk"] / totals["memory"] - 1, "blocked": blocked / totals["disk"]}


def motion_input(setup: Setup, _: bool) -> Result:
    gan = MotionGan(setup.gan, setup.grids.field_size)
    return _waiting(compiled_step(gan), setup.motion_batches())


def landmark_input(setup: Setup, _: bool) -> Result:
    gan = LandmarkGan(setup.landmarks, setup.canvas.size)
    return _waiting(compiled_step(gan), setup.landmark_batches())


def sampling(setup: Setup, ours: bool) -> Result:
    model, image = setup.motion_model(), setup.motion_records().image("case0")
    if ours:
        first = next(model.chunks(image, CHUNK, seed=0))
        seconds = timed(lambda: sum(map(len, model.chunks(image, setup.samples, seed=0))), least=1)
    else:
        stock_c, stock_g = stock_motion.stock_sampler(model.samplers[0], model.image_size, 0.0)
        seen = network_image(image.array, model.image_size)
        rng = np.random.default_rng(0).spawn(2)[1]

        def predict(count: int) -> np.ndarray:
            noise = rng.standard_normal((count, setup.gan.noise_size), np.float32)
            features = stock_c.predict(np.tile(seen, (count, 1, 1, 1, 1)), verbose=0)
            return model.scale_mm * stock_g.predict([noise, *features], verbose=0)

        first = predict(64)
        chunks = range(setup.samples // 500)
        seconds = timed(lambda: [len(predict(500)) for _ in chunks], least=1)
    check = first[:4].ravel()[::997].tolist()
    return {"seconds": seconds * 10_000 / setup.samples, "check": check}


def errors(setup: Setup, ours: bool) -> Result:
    rng, length = np.random.default_rng(0), 3 * setup.grids.field_size**3
    simulated, samples = (rng.standard_normal((n, length), np.float32) for n in (512, 10_000))

    def both() -> list[float]:
        nearest = NearestErrors(simulated)
        for start in range(0, len(samples), CHUNK):
            nearest.add(samples[start : start + CHUNK])
        return [nearest.generalisability, nearest.specificity]

    if ours:
        return {"check": both(), "seconds": timed(both)}
    lengths = [np.vecdot(one, one) for one in (samples, simulated)]
    rmse = np.sqrt((lengths[0][:, None] - 2 * samples @ simulated.T + lengths[1]) * 3 / length)
    check = [float(rmse.min(axis=axis).mean()) for axis in (0, 1)]
    return {"check": check, "seconds": timed(lambda: samples @ simulated.T)}


def detection(setup: Setup, ours: bool) -> Result:
    network, size = Detector(setup.landmarks), setup.canvas.size
    image = np.random.default_rng(0).random((1, size, size, 1), np.float32)
    if ours:
        run = onnx_runner(to_onnx(maps_function(network, size)))
    else:
        stock = stock_landmarks.stock_detector(network, size)
        run = stock_landmarks.with_probabilities(stock).predict_on_batch
    return {"check": run(image).ravel()[::4999].tolist(), "seconds": timed(lambda: run(image))}


def frame_rate(setup: Setup, _: bool) -> Result:
    detector = setup.landmark_model()
    sweep = Sweep(np.random.default_rng(0).random((1, 512, 512), np.float32), np.full(2, 0.169))
    detector.detect(sweep)
    return {"seconds": timed(lambda: detector.detect(sweep))}


def matrix_product(*_: object) -> Result:
    matrix, product = tf.random.normal((2048, 2048)), tf.function(lambda a: a @ a)
    product(matrix)
    return {"seconds": timed(lambda: product(matrix)), "flops": 2 * 2048**3}


if __name__ == "__main__":
    case, size, side, folder = sys.argv[1:]
    keras.utils.set_random_seed(0)
    print(json.dumps(globals()[case](Setup(size, Path(folder)), side == "ours")))
