"""Run folders of earlier format versions, read as today's. Nothing on disk is changed.

Version 1 kept a job's whole state in `checkpoint.npz`, as arrays named NETWORK/LAYER/WEIGHT, and a
convolution owned its batch normalisation. In versions 2 and 3, Keras named the arrays after layer
classes of ours.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

VERSION_1_CHECKPOINT = "checkpoint.npz"
NOTES = {"step": "step", "best/error_mm": "error_mm", "best/peak": "typical_peak"}
_NORMALIZATION = {
    "gamma": "gamma",
    "beta": "bias",
    "moving_mean": "mean",
    "moving_variance": "variance",
}


def current_description(content: dict[str, Any]) -> dict[str, Any]:
    if content["format_version"] > 1:
        return content
    return {name: value for name, value in content.items() if name != "model"} | content["model"]


def version_1_weights(path: Path) -> Path | None:
    """The file that stands for `path`, until training writes that."""
    old = path.with_name(VERSION_1_CHECKPOINT)
    return old if old.exists() and not path.exists() else None


def in_stock_names(model: Any, path: Path, copy: Path) -> Path:
    """`path`, or if it is of version 2 or 3, a `copy` of it that `model` can load."""
    with h5py.File(path, locking=False) as old:
        if not old.visit(lambda name: "row_batch_normalization" in name or None):
            return path
        model.save_weights(copy)
        with h5py.File(copy, "r+") as new:
            earlier = _by_layer_name(old)
            for key, arrays in _by_layer_name(new).items():
                for index, array in arrays.items():
                    if array.shape != earlier[key][index].shape:
                        raise ValueError(f"{key} has another shape")
                    array[()] = earlier[key][index][()]
    return copy


def _by_layer_name(file: h5py.File) -> dict[str, h5py.Group]:
    """Each group of arrays, under a path in which the name of a layer stands for its class."""
    paths: list[str] = []
    file.visit(paths.append)
    groups = {path: file[path] for path in paths if path.endswith("vars") and len(file[path])}
    return {
        re.sub(r"layers/\w+/vars$", group.attrs.get("name", ""), path): group
        for path, group in groups.items()
    }


def notes(arrays: Mapping[str, np.ndarray]) -> dict[str, float]:
    return {NOTES[name]: float(array) for name, array in arrays.items()}


def assign_weights(model: Any, arrays: Mapping[str, np.ndarray], whole: bool) -> None:
    """`model` is a trainer if the `whole` state is wanted, or else what inference uses."""
    saved = {name.partition("/")[0] for name in arrays}
    prefix = next((f"{name}/" for name in ("average", "best") if name in saved), "")
    if not whole:
        for network in getattr(model, "networks", {model.name: model}).values():
            _assign_network(network, arrays, prefix)
        return
    model.step.assign(arrays["step"])
    for name, network in model.networks.items():
        _assign_network(network, arrays, "")
        _assign_optimizer(getattr(model, f"{name}_optimizer"), network, arrays)
    if "average" in saved:
        assign_weights(model.sampler, arrays, whole=False)


def _old_names(network: Any) -> list[tuple[Any, str, bool]]:
    """Each weight, its old name, and whether its last two axes were the other way round."""
    listed = []
    for layer in network.layers:
        for weight in layer.weights:
            owner = layer.name.removesuffix("_norm")
            name = weight.name if owner == layer.name else _NORMALIZATION[weight.name]
            swapped = owner.startswith("deconv") and name == "kernel"
            listed.append((weight, f"{network.name}/{owner}/{name}", swapped))
    return listed


def _assign_network(network: Any, arrays: Mapping[str, np.ndarray], prefix: str) -> None:
    for weight, name, swapped in _old_names(network):
        weight.assign(_in_keras_order(arrays[prefix + name], swapped))


def _assign_optimizer(optimizer: Any, network: Any, arrays: Mapping[str, np.ndarray]) -> None:
    """After a few scalars come Adam's two moments of each weight, in the order of the file."""
    old = [arrays[f"optimizer/{network.name}/{i}"] for i in range(len(optimizer.variables))]
    trained = {
        name: (weight, swapped) for weight, name, swapped in _old_names(network) if weight.trainable
    }
    old_order = [name for name in arrays if name in trained]
    scalars = len(old) - 2 * len(trained)
    values = old[:scalars]
    for name, (_, swapped) in trained.items():
        first = scalars + 2 * old_order.index(name)
        values += [_in_keras_order(moment, swapped) for moment in old[first : first + 2]]
    optimizer.set_weights(values)


def _in_keras_order(array: np.ndarray, swapped: bool) -> np.ndarray:
    return array.swapaxes(-1, -2) if swapped else array
