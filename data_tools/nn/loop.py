"""The training loop. A batch depends on its step alone, so a resumed run equals an unbroken one."""

import functools
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure
from tqdm import tqdm

from data_tools.checkpoints import CHECKPOINT, restore, save_arrays, saved_step
from data_tools.errors import InputError
from data_tools.figures import figure_pixels
from data_tools.nn import Tensor, replicas
from data_tools.nn.updates import Trainer
from data_tools.runs import exclusive
from data_tools.settings import Execution

log = logging.getLogger(__name__)

Batch = dict[str, Tensor]
Report = dict[str, float | Figure]
_LOG_EVERY = 20


def strategy_for(execution: Execution, batch_size: int) -> tf.distribute.Strategy:
    """Build the model in this strategy's scope."""
    gpus = [device.name for device in tf.config.list_logical_devices("GPU")]
    if execution.gpus == 1:
        return tf.distribute.get_strategy()
    if execution.gpus > len(gpus):
        raise InputError(f"--gpus={execution.gpus}: TensorFlow sees {len(gpus)} GPUs.")
    if batch_size % execution.gpus:
        raise InputError(f"--gpus={execution.gpus}: must divide the batch size, {batch_size}.")
    if execution.xla == "on":
        raise InputError("--xla=on: works on one device only.")
    return mirrored(*gpus[: execution.gpus])


@functools.cache
def mirrored(*devices: str) -> tf.distribute.Strategy:
    """Made once: the collective operations of two strategies in one process collide."""
    return tf.distribute.MirroredStrategy(devices)


def compiled_step(model: Trainer, xla: str = "auto") -> Callable[[Batch], dict[str, Tensor]]:
    """`model.train_step` as one graph, with the batch shared out if there are several devices."""
    strategy = model.distribute_strategy
    if strategy.num_replicas_in_sync == 1:
        on_gpu = bool(tf.config.list_logical_devices("GPU"))
        jit = xla == "on" or (xla == "auto" and on_gpu)
        return tf.function(model.train_step, jit_compile=jit, autograph=False)

    def on_replica(batch: Batch) -> dict[str, Tensor]:
        shares = {name: replicas.own_rows(batch[name]) for name in batch if name != "seed"}
        return model.train_step({**batch, **shares})

    @tf.function(autograph=False)
    def step(batch: Batch) -> dict[str, Tensor]:
        results = strategy.run(on_replica, (batch,))
        return {name: strategy.reduce("mean", value, None) for name, value in results.items()}

    return step


def prefetched(batch_at: Callable[[int], Batch], steps: range) -> Iterator[Batch]:
    """Prepares the next batch while this one is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(batch_at, steps.start)
        for step in steps:
            batch, coming = coming.result(), pool.submit(batch_at, step + 1)
            yield batch


def train(
    model: Trainer,
    batch_at: Callable[[int], Batch],
    report: Callable[[int], Report],
    *,
    folder: Path,
    steps: int,
    execution: Execution,
    description: str,
    report_every: int,
) -> None:
    """Trains up to `steps`, from the checkpoint in `folder` if there is one."""
    checkpoint = folder / CHECKPOINT
    with exclusive(folder), _deferred_interrupt() as interrupted:
        start = saved_step(checkpoint)
        if start >= steps:
            return
        if start:
            restore(checkpoint, model.state())
            log.info("Resuming %s from step %d of %d.", folder, start, steps)
        run_step = compiled_step(model, execution.xla)
        writer = tf.summary.create_file_writer(str(folder))
        progress = tqdm(desc=folder.name, total=steps, initial=start, unit="step", mininterval=1)
        with writer.as_default(), progress:
            tf.summary.text("settings", description, step=0)
            for step, batch in enumerate(prefetched(batch_at, range(start, steps)), start + 1):
                results = {name: float(value) for name, value in run_step(batch).items()}
                _require_finite(results, step, checkpoint)
                if step % _LOG_EVERY == 0 or step in (1, steps):
                    _write_summaries(dict(results), step)
                if step % report_every == 0 or step == steps:
                    _write_summaries(report(step), step)
                stop = interrupted.is_set()
                if step % execution.checkpoint_every == 0 or step == steps or stop:
                    state = {name: variable.numpy() for name, variable in model.state().items()}
                    _require_finite(state, step, checkpoint)
                    writer.flush()
                    save_arrays(checkpoint, {**state, "step": step})
                progress.update()
                if stop:
                    log.info("\nSaved step %d. Run the same command to resume.", step)
                    raise KeyboardInterrupt
        writer.close()


def _require_finite(values: dict, step: int, checkpoint: Path) -> None:
    for name, value in values.items():
        if not np.isfinite(value).all():
            kept = saved_step(checkpoint)
            state = f"The checkpoint of step {kept} is intact." if kept else "Nothing was saved."
            raise InputError(
                f"{checkpoint.parent}: {name} is not finite at step {step}. {state} "
                "Start a new run with a lower --learning_rate."
            )


def _write_summaries(report: Report, step: int) -> None:
    for name, value in report.items():
        if isinstance(value, Figure):
            tf.summary.image(name, figure_pixels(value)[None], step=step)
        else:
            tf.summary.scalar(name, value, step=step)


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C waits for the step to end, so that it can be saved. A second does not."""
    interrupted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return

    def note(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    before = signal.signal(signal.SIGINT, note)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, before)
