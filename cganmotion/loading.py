"""Opens either kind of motion run."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cganmotion.extensions.modes import coefficient_chunks
from cganmotion.gan.groups import mixture_chunks, priors
from cganmotion.model import TrainedModel
from cganmotion.runs import NETWORK, POPULATION, BasisRun, GanRun, MotionRun
from data_tools.errors import reading
from data_tools.geometry import Volume
from data_tools.training.checkpoints import load_arrays, weights_file
from data_tools.training.onnx_cache import cached_runner
from data_tools.training.runs import open_run
from data_tools.training.startup import import_tensorflow_quietly

# Of a GAN. For more, TensorFlow's quicker 3D convolutions make up for its start.
_MOST_ONNX_SAMPLES = 4096


def load_model(path: Path | str, samples: int | None = None) -> TrainedModel:
    """Told that only a few `samples` are wanted, it draws the same ones without TensorFlow."""
    run: MotionRun = open_run(path, GanRun, BasisRun)
    run.announce()
    if samples is not None and (samples <= _MOST_ONNX_SAMPLES or isinstance(run, BasisRun)):
        return OnnxModel(run)
    return _in_keras(run)


def cache_for_onnx(run: MotionRun) -> None:
    """Makes a finished run's copy for ONNX Runtime now, so that its first use need not."""
    OnnxModel(run)


class OnnxModel(TrainedModel):
    """The graph that `export_motion` writes, in ONNX Runtime."""

    label = "Motion model"

    def __init__(self, run: MotionRun) -> None:
        self.run, self.grids = run, run.grids
        if isinstance(run, GanRun):
            sources = list(map(weights_file, run.trained_members()))
        else:
            assert isinstance(run, BasisRun)
            weights = weights_file(run.trained_model(NETWORK, run.settings.steps))
            sources = [weights, run.folder / POPULATION]
            with reading(sources[-1], "a basis model's population"):
                population = load_arrays(sources[-1], "coefficients", "bandwidth")
                self._blurred = population["coefficients"], float(population.get("bandwidth", 0))
        self._sample = cached_runner(Path(__file__).parent, run, sources, self.to_onnx)

    def chunks(self, image: Volume, count: int, seed: int) -> Iterator[np.ndarray]:
        run, array = self.run, np.ascontiguousarray(image.array[None, ..., None], np.float32)
        if not isinstance(run, GanRun):
            each = coefficient_chunks(*self._blurred, count, seed)
            return (self._sample(array, drawn)[0] for drawn in each)
        return mixture_chunks(
            lambda member, noise: self._sample(array, noise, np.array(member, np.int32))[0],
            np.asarray(priors(run.members)),
            run.settings.noise_size,
            run.grids.field_size,
            count,
            seed,
        )

    def to_onnx(self) -> bytes:
        model = _in_keras(self.run)
        from cganmotion.export import graph_of
        from data_tools.training.export import to_onnx

        return to_onnx(graph_of(model, for_cpu=True)[0])


def _in_keras(run: MotionRun) -> TrainedModel:
    import_tensorflow_quietly()
    from cganmotion.extensions.basis import BasisModel
    from cganmotion.gan.ensemble import Ensemble

    if isinstance(run, GanRun):
        return Ensemble(run)
    assert isinstance(run, BasisRun)
    return BasisModel(run)
