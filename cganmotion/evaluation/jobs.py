"""Runs independent jobs here, or on a Dask cluster whose workers share the file system."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras

from data_tools.errors import InputError
from data_tools.training.runs import Busy

Job = Callable[[], Any]
_RETRY_SECONDS = 2.0
# Keras's number format is global, and a worker's GPU should hold one job.
_ONE_AT_A_TIME = threading.Lock()


def run_job(job: Job) -> Any:
    """Waits out another writer, such as a worker that was given up for dead and is not."""
    with _ONE_AT_A_TIME:
        while True:
            try:
                return job()
            except Busy:
                time.sleep(_RETRY_SECONDS)
            finally:
                keras.backend.clear_session()


@contextmanager
def job_runner(scheduler: str | None) -> Iterator[Callable[[Sequence[Job]], list[Any]]]:
    """Dask gives a dead worker's job to another, which resumes from its checkpoint."""
    if scheduler is None:
        yield lambda jobs: [run_job(job) for job in jobs]
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask. Install this package's `dask` extra.") from None
    with Client(scheduler) as client:
        yield lambda jobs: client.gather([client.submit(run_job, job, pure=False) for job in jobs])
