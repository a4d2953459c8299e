"""Tiny models of both papers, each with a batch such as its dataset makes."""

import numpy as np

from cganmotion import MotionGan
from cganmotion.gan.augmentation import random_affines
from cganmotion.settings import GanSettings
from data_tools.motion_records import MotionGrids
from data_tools.ultrasound.canvas import Canvas
from landmark_net import LandmarkGan
from landmark_net.augmentation import random_motions
from landmark_net.settings import LandmarkSettings
from tests.helpers import TINY_GAN

NO_DROPOUT = {"conditioner_dropout": 0, "generator_dropout": 0}


def motion(**changes):
    rng = np.random.default_rng(0)
    batch = {
        "field": np.float32(rng.uniform(-1, 1, (4, 8, 8, 8, 3))),
        "image": np.float32(rng.normal(size=(4, 8, 8, 8, 1))),
    }
    settings = GanSettings(**TINY_GAN | NO_DROPOUT | {"instance_noise": 0.1} | changes, image_mm=5)
    batch |= random_affines([0, 0], 4, settings) | {"scale_mm": np.full(4, 5, np.float32)}
    return MotionGan(settings, MotionGrids(fov_mm=40)), batch


def landmarks(**changes):
    rng = np.random.default_rng(0)
    points = np.float32(rng.uniform(5, 28, (4, 6, 2)))
    batch = {"image": rng.random((4, 32, 32, 1), np.float32), "points": points, "outline": points}
    settings = LandmarkSettings(filters=2, **changes)
    matrix, shift, changed = random_motions([0, 0], 4, settings, 4.0)
    change = {"matrix": matrix, "shift": shift, "noise": 0.05 * changed}
    batch["augmentation"] = change | {"points": points, "outline": points}
    return LandmarkGan(settings, Canvas(size=32, spacing_mm=1)), batch
