import keras
import pytest

from cganmotion.extensions.basis import build_basis_network
from cganmotion.gan import networks as motion
from cganmotion.settings import BasisSettings, GanSettings
from data_tools.motion_records import MotionGrids
from landmark_net import networks as landmarks
from landmark_net.settings import LandmarkSettings
from tests.helpers import ROOT

NETWORKS = {
    "Conditioner": lambda: motion.build_conditioner(GanSettings(), MotionGrids()),
    "Generator": lambda: motion.build_generator(GanSettings(), MotionGrids()),
    "Motion discriminator": lambda: motion.build_discriminator(GanSettings(), MotionGrids()),
    "Basis network": lambda: build_basis_network(BasisSettings(), 24),
    "Detector": lambda: landmarks.build_detector(LandmarkSettings(), 512),
    "Contour discriminator": lambda: landmarks.build_discriminator(LandmarkSettings(), 512),
}


def table(network):
    """A row for each block: a layer, with those that are named after it."""
    blocks = {}
    for layer in network.layers:
        blocks.setdefault(layer.name.partition("_")[0], []).append(layer)
    lines = ["| Block | Layers | Output | Weights |", "| --- | --- | --- | --- |"]
    for name, layers in blocks.items():
        kinds = [type(one).__name__.removesuffix("Layer") for one in layers]
        for index, one in enumerate(layers):
            if getattr(one, "activation", keras.activations.linear) != keras.activations.linear:
                kinds[index] += f" ({one.activation.__name__})"
        shape = " × ".join(map(str, layers[-1].output.shape[1:]))
        weights = sum(one.count_params() for one in layers)
        lines.append(f"| `{name}` | {', '.join(kinds)} | {shape} | {weights:,} |")
    return "\n".join(lines)


@pytest.mark.parametrize("title", NETWORKS)
def test_the_manual_lists_each_networks_true_layers_and_shapes(title):
    assert f"## {title}\n\n{table(NETWORKS[title]())}\n" in (ROOT / "docs/networks.md").read_text()
