"""Starting TensorFlow, which takes seconds, only when it is needed and without its banner."""

import functools
import logging
import os
import shutil
import sys
from pathlib import Path

import numpy as np


def has_nvidia_driver() -> bool:
    return Path("/proc/driver/nvidia/version").exists() or bool(shutil.which("nvidia-smi"))


def has_gpu() -> bool:
    """Without a driver, the answer needs no TensorFlow."""
    if not has_nvidia_driver() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    import_tensorflow_quietly()
    return bool(sys.modules["tensorflow"].config.list_physical_devices("GPU"))


@functools.cache
def has_avx512() -> bool:
    extensions = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    return any(name.startswith(("AVX512", "X86_V4")) for name in extensions)


def import_tensorflow_quietly() -> None:
    """TensorFlow's C++ start-up banner ignores its own log level."""
    if "tensorflow" in sys.modules:
        return
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            import tensorflow as tf

            tf.config.list_physical_devices()
    finally:
        os.dup2(saved, 2)
        os.close(saved)
    tf.get_logger().setLevel(logging.ERROR)
