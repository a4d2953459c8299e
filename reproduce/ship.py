"""`python -m reproduce.ship RUN` makes a finished run the package's `pretrained` one."""

import sys
from pathlib import Path
from typing import Any

import h5py
import onnx

from cganmotion.evaluation.baselines import PopulationPca
from cganmotion.loading import OnnxModel
from cganmotion.runs import SHIPPED_PCA, GanRun
from data_tools.io.files import read_json, write_json
from data_tools.phantoms.cohort import cache_folder
from data_tools.training.checkpoints import MODEL, save_arrays, saved_step
from data_tools.training.onnx_cache import SHIPPED_COPY
from data_tools.training.runs import RUN_FILE, open_run
from landmark_net.detection.inference import LandmarkDetector
from landmark_net.runs import NETWORK, LandmarkRun
from landmark_net.segmentation.inference import Segmenter
from landmark_net.segmentation.runs import SegmenterRun

_LEAST_HALVED = 1000  # Larger arrays are stored as float16.
_MODELS: dict[type, Any] = {
    GanRun: OnnxModel,
    LandmarkRun: LandmarkDetector,
    SegmenterRun: Segmenter,
}


def ship(folder: str) -> None:
    run: GanRun | LandmarkRun | SegmenterRun = open_run(folder, *_MODELS)  # type: ignore[assignment]
    jobs = [member.name for member in run.members] if isinstance(run, GanRun) else [NETWORK]
    if run.inherited or not Path(run.data).is_relative_to(cache_folder().resolve()):
        sys.exit(f"{folder}: must have learnt from the built-in phantoms alone.")
    if any(saved_step(run.folder / job) != run.settings.steps for job in jobs):
        sys.exit(f"{folder}: has not finished training.")
    assert run.shipped
    for job in jobs:
        (run.shipped / job).mkdir(parents=True, exist_ok=True)
        _halve_weights(run.folder / job / MODEL, run.shipped / job / MODEL)
    write_json(run.shipped / RUN_FILE, read_json(run.folder / RUN_FILE) | {"data": "phantom"})
    (run.shipped / SHIPPED_COPY).write_bytes(_halved_graph(_MODELS[type(run)](run).to_onnx()))
    if isinstance(run, GanRun):
        pca = PopulationPca.of_run(run)
        halved = {"mean": pca.mean.astype("f2"), "modes": pca.modes.astype("f2")}
        save_arrays(run.shipped / SHIPPED_PCA, halved)


def _halve_weights(source: Path, target: Path) -> None:
    with h5py.File(source) as whole, h5py.File(target, "w") as half:

        def copy(name: str, item: h5py.Dataset | h5py.Group) -> None:
            if isinstance(item, h5py.Group):
                half.require_group(name).attrs.update(item.attrs)
            else:
                half[name] = item[()].astype("f2" if item.size > _LEAST_HALVED else item.dtype)

        whole.visititems(copy)
        half.attrs.update(whole.attrs)


def _halved_graph(content: bytes) -> bytes:
    """ONNX Runtime casts the weights back once, as it loads them."""
    model = onnx.load_from_string(content)
    for weight in model.graph.initializer:
        name, array = weight.name, onnx.numpy_helper.to_array(weight)
        if array.size > _LEAST_HALVED:
            weight.CopyFrom(onnx.numpy_helper.from_array(array.astype("f2"), f"{name}/half"))
            cast = onnx.helper.make_node("Cast", [weight.name], [name], to=onnx.TensorProto.FLOAT)
            model.graph.node.insert(0, cast)
    return model.SerializeToString()


if __name__ == "__main__":
    ship(*sys.argv[1:])
