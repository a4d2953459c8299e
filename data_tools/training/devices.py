"""Which devices train, and why a GPU does not."""

import functools
import logging
import os
import re
import subprocess
import sys

import tensorflow as tf

from data_tools.errors import InputError
from data_tools.settings import Execution
from data_tools.training.startup import has_nvidia_driver

log = logging.getLogger(__name__)

_PROBE = "import tensorflow as tf; tf.config.list_physical_devices('GPU')"
_SHOWN_LINES = 8


def strategy_for(execution: Execution, batch_size: int) -> tf.distribute.Strategy:
    """Build the model in this strategy's scope."""
    gpus = [device.name for device in tf.config.list_logical_devices("GPU")]
    if not gpus and (cause := why_no_gpu()):
        log.warning(cause)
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


def jit_compile(execution: Execution) -> bool | str:
    return execution.xla == "on" or (execution.xla == "auto" and "auto")


def describe_devices(count: int) -> str:
    gpus = tf.config.get_visible_devices("GPU")[:count]
    names = [
        tf.config.experimental.get_device_details(gpu).get("device_name", "GPU") for gpu in gpus
    ]
    return ", ".join(names) or "the CPU"


@functools.cache
def why_no_gpu() -> str | None:
    """TensorFlow explains itself only while it starts, so another process starts it aloud."""
    if not has_nvidia_driver() or tf.config.list_physical_devices("GPU"):
        return None
    problem = "An NVIDIA driver is present, but TensorFlow can use no GPU"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return f"{problem}: CUDA_VISIBLE_DEVICES hides them all."
    aloud = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "dso_loader=2"}
    probe = subprocess.run(
        [sys.executable, "-c", _PROBE], env=aloud, capture_output=True, text=True
    )
    lines = [line.partition("] ")[2] or line for line in probe.stderr.splitlines()]
    causes = [one for one in dict.fromkeys(lines) if re.search(r"(?i)cuda|cudnn|gpu|dlerror", one)]
    causes = [one for one in causes if not one.startswith("Successfully")]
    if not tf.test.is_built_with_cuda():
        causes.insert(0, "This build of TensorFlow has no CUDA support.")
    advice = "Install this package's `gpu` extra, and check that `nvidia-smi` works."
    return "\n  ".join([f"{problem}:", *causes[:_SHOWN_LINES], advice])
