"""Small data with known answers."""

import csv
import threading
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pyigtl
import tensorflow as tf
from nibabel.affines import from_matvec
from PIL import Image
from scipy.spatial.transform import Rotation
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from data_tools.geometry import Grid, Volume
from data_tools.training.checkpoints import CHECKPOINT, MODEL
from data_tools.ultrasound.contours import POINT_COLUMNS, RAYS
from data_tools.volumes import write_volume
from landmark_net.detection.server import LandmarkServer
from landmark_net.settings import ServeSettings

PATIENCE = 30
ROOT = Path(__file__).parent.parent
NIFTYSIM = ROOT / "tests" / "fixtures" / "niftysim"
TINY_GAN = {
    "folds": 3,
    "conditioner_channels": 1,
    "generator_channels": 8,
    "discriminator_channels": 2,
    "minibatch_features": 8,
    "minibatch_dimensions": 4,
    "noise_size": 6,
    "batch_size": 4,
    "steps": 3,
}


def flags(**values):
    return [f"--{name}={value}" for name, value in values.items()]


def refusal(main, capsys, **values):
    """Runs a command that must fail, and returns its message."""
    capsys.readouterr()
    assert main(flags(**values)) == 1
    message = capsys.readouterr().err
    assert "Traceback" not in message
    return message


def oblique_grid(centre=(12.0, -20.0, 7.0), shape=(40, 22, 32), spacing=(1.5, 2.8, 2.0)):
    turn = Rotation.from_euler("xyz", [14, -9, 21], degrees=True).as_matrix()
    axes = turn[:, [1, 2, 0]] * spacing * [1, 1, -1]
    return Grid(shape, from_matvec(axes, centre - axes @ (np.array(shape) - 1) / 2))


def blob(grid, centre, sigma=9.0):
    squares = np.square(grid.points() - centre).sum(axis=-1)
    return Volume(np.float32(100 * np.exp(-squares / (2 * sigma**2))), grid)


def ellipsoid(grid, centre, radii):
    return Volume(np.uint8(np.square((grid.points() - centre) / radii).sum(-1) < 1), grid)


def write_motion_patient(folder, seed, simulations=10):
    """Fields that move right or left, and always to the front and the head: two groups."""
    rng, grid = np.random.default_rng(seed), oblique_grid()
    write_volume(folder / "mr.nii.gz", blob(grid, grid.centre + rng.uniform(-5, 5, 3)))
    write_volume(folder / "gland.nii.gz", ellipsoid(grid, grid.centre, [18, 12, 15]))
    cube = Grid.cube(grid.centre, 8, 5.0)
    for index in range(simulations):
        shift = rng.uniform(1, 3, 3) * [1 if index < 7 else -1, 1, 1]
        field = shift + (cube.points() - cube.centre) * rng.normal(0, 0.06, 3)
        write_volume(folder / f"sim{index}.nii.gz", Volume(field, cube))


def ring_frame(rng, shape=(70, 96), spacing=(0.8, 1.0), centre_mm=None):
    """A bright ellipse, and its six landmarks in pixels."""
    centre = (np.array(shape[::-1]) - 1) / 2 * spacing
    centre += rng.uniform(-5, 5, 2) if centre_mm is None else centre_mm
    radii = rng.uniform(14, 20, 2)
    mm = np.moveaxis(np.indices(shape)[::-1], 0, -1) * spacing
    level = np.linalg.norm((mm - centre) / radii, axis=-1)
    pixels = 200 * np.exp(-(((level - 1) / 0.12) ** 2)) + 40 * rng.random(shape)
    points = centre + RAYS / np.linalg.norm(RAYS / radii, axis=1, keepdims=True)
    return pixels.astype(np.uint8), points / spacing


def ring_rows(folder, patients, frames=2):
    rng, rows = np.random.default_rng(0), []
    for patient in range(patients):
        for frame in range(frames):
            pixels, points = ring_frame(rng)
            Image.fromarray(pixels).save(folder / f"{patient}_{frame}.png")
            rows.append(
                {"patient": f"p{patient}", "image": f"{patient}_{frame}.png", "frame": frame}
                | {"spacing_x_mm": 0.8, "spacing_y_mm": 1.0}
                | point_cells(points)
            )
    return rows


def point_cells(points):
    return dict(zip(POINT_COLUMNS, points.ravel().round(3), strict=True))


def write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list({name: None for row in rows for name in row}))
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def saved_arrays(path):
    arrays = {}
    with h5py.File(path) as file:
        file.visititems(
            lambda name, item: arrays.update({name: item[()]} if hasattr(item, "shape") else {})
        )
    return arrays


def assert_same_checkpoint(one, other):
    """Two jobs' folders."""
    for name in (CHECKPOINT, MODEL):
        first, second = saved_arrays(one / name), saved_arrays(other / name)
        assert first and list(first) == list(second)
        for key, array in first.items():
            np.testing.assert_array_equal(array, second[key], key)


def one_step(model, batch):
    dataset = tf.data.Dataset.from_tensors(batch)
    history = model.fit(dataset, shuffle=False, verbose=0).history
    return {name: values[0] for name, values in history.items()}


def with_random_weights(model):
    """So that no bias, statistic or layer is too near its start to matter."""
    rng = np.random.default_rng(0)
    for weight in (one for network in model.networks.values() for one in network.weights):
        if weight.name == "kernel":
            weight.assign(rng.normal(0, 1.3 / np.sqrt(np.prod(weight.shape[:-1])), weight.shape))
        elif weight.name in ("gamma", "moving_variance"):
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
        else:
            weight.assign(rng.normal(0, 0.2, weight.shape))
    return model


def normalized_by(network, name, x):
    gamma, beta, mean, variance = network.get_layer(f"{name}_norm").get_weights()
    return gamma * (x - mean) / np.sqrt(variance + 1e-3) + beta


@contextmanager
def serving(detector, **values):
    server = LandmarkServer(detector, ServeSettings(port=0, **values))
    thread = threading.Thread(target=server.serve, daemon=True)
    thread.start()
    client = pyigtl.OpenIGTLinkClient(*server.address)
    try:
        yield server, client
    finally:
        client.stop()
        server.stop()
        thread.join(PATIENCE)
    assert not thread.is_alive()


def summaries(folder):
    events = EventAccumulator(str(folder), {"tensors": 0}).Reload()
    return {tag: events.Tensors(tag) for tag in events.Tags()["tensors"]}
