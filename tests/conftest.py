import gc
import importlib
import logging
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

from data_tools.motion.conversion import convert_motion
from data_tools.motion.sources import SourceSettings
from data_tools.motion_records import MotionGrids
from data_tools.ultrasound.canvas import Canvas
from data_tools.ultrasound.conversion import convert_ultrasound
from tests.helpers import TINY_GAN, flags, ring_rows, write_motion_patient, write_table

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    gc.set_threshold(30_000)  # As the commands do: it takes time from tracing.
    cache = tempfile.TemporaryDirectory()
    config.add_cleanup(cache.cleanup)
    os.environ["XDG_CACHE_HOME"] = cache.name
    if hasattr(config, "workerinput"):  # Each of pytest-xdist's workers has one core.
        os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"], "1")
        threadpool_limits(1)
    import tensorflow as tf

    # Tests use a GPU if there is one, at full precision. Those of replicas use two logical CPUs.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)


def trained(module, folder, **values):
    assert importlib.import_module(module).main(flags(run_dir=folder, **values)) == 0
    return folder


@pytest.fixture
def caplog(caplog):
    """Also after a command has given the packages' loggers a handler of their own."""
    for package in ("data_tools", "cganmotion", "landmark_net"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [], True
    caplog.set_level(logging.INFO)
    return caplog


@pytest.fixture(scope="session")
def outside_data():
    if "PROSTATE_TEST_DATA" not in os.environ:
        pytest.skip("PROSTATE_TEST_DATA is not set")
    return Path(os.environ["PROSTATE_TEST_DATA"])


@pytest.fixture(scope="session")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("work")


@pytest.fixture(scope="session")
def patients(work):
    for index in range(6):
        write_motion_patient(work / "patients" / f"case{index}", index)
    return work / "patients"


@pytest.fixture(scope="session")
def motion_records(work, patients):
    return convert_motion(patients, work / "motion", MotionGrids(fov_mm=40), SourceSettings())


@pytest.fixture(scope="session")
def gan_run(work, motion_records):
    values = {**TINY_GAN, "image_mm": 4, "average_decay": 0.5, "learning_rate": 0.01}
    values |= {"cosine_decay": False}
    return trained("cganmotion.commands.train_cgan", work / "gan", data=work / "motion", **values)


@pytest.fixture(scope="session")
def basis_run(work, motion_records):
    values = {"data": work / "motion", "folds": 3, "steps": 30, "channels": 2, "modes": 4}
    return trained("cganmotion.commands.train_basis", work / "basis", **values)


@pytest.fixture(scope="session")
def ultrasound_records(work):
    (work / "frames").mkdir()
    table = write_table(work / "frames" / "table.csv", ring_rows(work / "frames", 40))
    return convert_ultrasound(table, work / "ultrasound", Canvas(size=32, spacing_mm=2.0))


@pytest.fixture(scope="session")
def landmark_run(work, ultrasound_records):
    values = {"filters": 8, "sigma_mm": 3, "steps": 700, "learning_rate": 0.01, "empty_share": 0.1}
    values |= {"data": work / "ultrasound", "validate_every": 350, "variant": "multitask"}
    return trained("landmark_net.commands.train_landmarks", work / "landmarks", **values)
