"""SavedModel and ONNX files, for software that does not have this package."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import tensorflow as tf
import tf2onnx

from data_tools.io.files import atomic_folder, write_json

_OPSET = 17


def to_onnx(function: Any) -> bytes:
    """`function` is a `tf.function` with an input signature."""
    model, _ = tf2onnx.convert.from_function(function, function.input_signature, opset=_OPSET)
    return model.SerializeToString()


def onnx_runner(model: bytes) -> Callable[..., np.ndarray]:
    options = onnxruntime.SessionOptions()
    # Spinning threads would take the cores from the NumPy work between two frames.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [one.name for one in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def export(function: Any, variables: Any, folder: Path, description: Mapping[str, Any]) -> None:
    """Writes `saved_model/`, `model.onnx` and `model.json`. `function` returns one named tensor."""
    module = tf.Module()
    module.serve, module.weights = function, [variable.value for variable in variables]
    with atomic_folder(folder, replaces="export") as partial:
        tf.saved_model.save(module, str(partial / "saved_model"), signatures=function)
        (partial / "model.onnx").write_bytes(to_onnx(function))
        write_json(partial / "model.json", dict(description))
