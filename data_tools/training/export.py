"""SavedModel and ONNX files, for software that does not have this package."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
import tf2onnx

from data_tools.io.files import write_json
from data_tools.io.outputs import atomic_folder
from data_tools.io.provenance import NOTICE

_OPSET = 17


def to_onnx(function: Any, note: str = "") -> bytes:
    """`function` is a `tf.function` with an input signature."""
    model, _ = tf2onnx.convert.from_function(function, function.input_signature, opset=_OPSET)
    model.doc_string = note
    return model.SerializeToString()


def export(function: Any, variables: Any, folder: Path, description: Mapping[str, Any]) -> None:
    """Writes `saved_model/`, `model.onnx` and `model.json`. `function` returns one named tensor."""
    module = tf.Module()
    module.serve, module.weights = function, [variable.value for variable in variables]
    with atomic_folder(folder, replaces="export") as partial:
        tf.saved_model.save(module, str(partial / "saved_model"), signatures=function)
        (partial / "model.onnx").write_bytes(
            to_onnx(function, NOTICE if description["synthetic"] else "")
        )
        write_json(partial / "model.json", dict(description))
