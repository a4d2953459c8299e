"""One resumable call of `fit`, into a folder of a run."""

import logging
import math
import re
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass

import keras
import tensorflow as tf

from data_tools.errors import InputError
from data_tools.io.outputs import exclusive
from data_tools.settings import Execution
from data_tools.training import devices
from data_tools.training.callbacks import Checkpoint, Progress, Report, Summaries
from data_tools.training.checkpoints import CHECKPOINT, load_weights, saved_step
from data_tools.training.runs import Run
from data_tools.training.trainer import Trainer

log = logging.getLogger(__name__)

_STEPS_PER_EPOCH = 20
_LEAST_REPORTS, _LONGEST_REPORT_INTERVAL = 5, 500


@dataclass(frozen=True)
class TrainingJob:
    run: Run
    name: str
    steps: int
    execution: Execution
    callbacks: Sequence[keras.callbacks.Callback] = ()
    later_steps: int = 0  # Of the run's jobs that follow this one.

    @property
    def steps_left(self) -> int:
        return max(self.steps - saved_step(self.run.folder / self.name), 0)

    def fit(
        self,
        model: Trainer,
        dataset: Callable[[], tf.data.Dataset],
        report: Callable[[int], Report],
        *,
        start: Callable[[], None] | None = None,
        inference: keras.Model | None = None,
        report_every: int | None = None,
    ) -> None:
        """Resumes from the job's checkpoint. Without one, `start` may set the first weights."""
        folder, run = self.run.folder / self.name, self.run
        model.compile(jit_compile=devices.jit_compile(self.execution))
        usual = min(math.ceil(self.steps / _LEAST_REPORTS), _LONGEST_REPORT_INTERVAL)
        with exclusive(folder), _stop_on_interrupt(model) as interrupted:
            if not (left := self.steps_left):
                return
            if left < self.steps:
                load_weights(model, folder / CHECKPOINT)
                log.info("Resuming %s from step %d of %d.", folder, self.steps - left, self.steps)
            elif start:
                start()
            log.info(
                "Training %s on %s in %s, with XLA %s.",
                folder,
                devices.describe_devices(self.execution.gpus),
                next(iter(model.networks.values())).dtype_policy.name,
                "on" if model.jit_compile else "off",
            )
            settings, interval = asdict(run.settings), report_every or usual
            # A step is validated before it is saved, so that a resumed run skips nothing.
            callbacks = [
                Progress(self.name, self.steps, self.later_steps),
                Summaries(folder, report, interval, settings, run.describe(), self.steps),
                Checkpoint(folder, self.execution.checkpoint_every, inference),
                *self.callbacks,
                keras.callbacks.LambdaCallback(
                    on_train_begin=lambda _: _stop(model) if interrupted.is_set() else None
                ),
            ]
            try:
                model.fit(
                    dataset(),
                    steps_per_epoch=_STEPS_PER_EPOCH,
                    epochs=math.ceil(left / _STEPS_PER_EPOCH),
                    callbacks=callbacks,
                    shuffle=False,
                    verbose=0,
                )
            except tf.errors.DataLossError as error:
                cause = re.search(r"(?:corrupted|truncated) record at \d+", error.message)
                raise InputError(
                    f"{run.data}: a shard is damaged ({cause and cause[0]}). "
                    "Copy or convert the data again."
                ) from error
            if interrupted.is_set():
                log.info("Saved step %d. Run the same command to resume.", saved_step(folder))
                raise KeyboardInterrupt


def copy_weights(source: keras.Model, target: keras.Model, folder: object) -> None:
    """For --init_from."""
    if [w.shape for w in source.weights] != [w.shape for w in target.weights]:
        raise InputError(
            f"--init_from={folder}: its {target.name} has other layers or widths than this run's. "
            "Give both runs the same network settings."
        )
    target.set_weights(source.get_weights())


def _stop(model: keras.Model) -> None:
    model.stop_training = True


@contextmanager
def _stop_on_interrupt(model: keras.Model) -> Iterator[threading.Event]:
    """The first Ctrl-C waits for the step to end, so that it can be saved. A second does not."""
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return

    def note(*_: object) -> None:
        interrupted.set()
        _stop(model)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    before = signal.signal(signal.SIGINT, note)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, before)
