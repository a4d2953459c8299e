import os
import signal
import subprocess
import sys
import time

import pytest
import tensorflow as tf
from distributed import Client, LocalCluster

from data_tools.training.checkpoints import saved_step
from tests.helpers import ROOT, TINY_GAN, assert_same_checkpoint, flags, read_rows


@pytest.mark.skipif(tf.config.list_physical_devices("GPU") != [], reason="A GPU does not repeat.")
def test_a_cluster_that_loses_a_worker_gives_the_local_result(motion_records, tmp_path):
    values = {**TINY_GAN, "steps": 100, "checkpoint_every": 10, "samples": 50, "only_folds": 1}
    values |= {"models": "unconditioned,basis,pca", "basis_steps": 5, "basis_modes": 2}

    def command(name, **more):
        given = flags(**values, data=motion_records.folder, run_dir=tmp_path / name, **more)
        return [sys.executable, ROOT / "bin" / "cross_validate", *given]

    member = "fold1/unconditioned/member7"
    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    loopback |= {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        Client(cluster) as client,
    ):
        pids = client.run(os.getpid)
        with subprocess.Popen(command("dask", scheduler=cluster.scheduler_address)) as process:
            while not saved_step(tmp_path / "dask" / member) and process.poll() is None:
                time.sleep(0.01)
            busy = [worker for worker, tasks in client.processing().items() if tasks]
            os.kill(pids[busy[0]], signal.SIGKILL)
        assert process.returncode == 0
        assert pids[busy[0]] not in client.run(os.getpid).values()

    subprocess.run(command("local"), check=True)
    assert_same_checkpoint(tmp_path / "dask" / member, tmp_path / "local" / member)
    rows = read_rows(tmp_path / "local" / "report" / "patients.csv")
    assert len(rows) == 2 * 4 + 2 * 4  # Held out, and the training patients of two models.
    assert read_rows(tmp_path / "dask" / "report" / "patients.csv") == rows

    finished = [*tmp_path.glob("local/**/*.weights.h5"), *tmp_path.glob("local/**/scores.json")]
    times = [path.stat().st_mtime_ns for path in finished]
    subprocess.run(command("local"), check=True)
    assert [path.stat().st_mtime_ns for path in finished] == times
