import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cganmotion.batches import MotionBatches
from cganmotion.commands.train_cgan import main
from data_tools.checkpoints import saved_step
from data_tools.runs import Run, exclusive
from tests.helpers import ROOT, TINY_GAN, assert_same_checkpoint, flags, refusal


def options(records, folder, **changes):
    return {**TINY_GAN, "data": records.folder, "run_dir": folder, "member": 7, **changes}


def test_ctrl_c_and_kill_resume_to_the_weights_of_an_unbroken_run(motion_records, tmp_path):
    def command(name):
        values = options(motion_records, tmp_path / name, steps=150, checkpoint_every=10)
        return [sys.executable, ROOT / "bin" / "train_cgan", *flags(**values)]

    checkpoint = tmp_path / "broken" / "member7" / "checkpoint.npz"
    for stop, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        before = saved_step(checkpoint)
        # A shell that runs the tests in the background leaves SIGINT ignored.
        with subprocess.Popen(
            command("broken"), preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        ) as process:
            while saved_step(checkpoint) == before and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(stop)
        assert process.returncode == status
        assert before < saved_step(checkpoint) < 150
    for name in ("broken", "whole"):
        subprocess.run(command(name), check=True)
    assert_same_checkpoint(checkpoint, tmp_path / "whole" / "member7" / "checkpoint.npz")


def test_a_non_finite_loss_leaves_the_last_checkpoint(
    motion_records, tmp_path, monkeypatch, capsys
):
    read = MotionBatches.__call__

    def poisoned(batches, step):
        batch = read(batches, step)
        return batch | {"field": batch["field"] * (np.nan if step == 3 else 1)}

    monkeypatch.setattr(MotionBatches, "__call__", poisoned)
    message = refusal(
        main, capsys, **options(motion_records, tmp_path, steps=9, checkpoint_every=2)
    )
    assert "not finite at step 4" in message
    assert saved_step(tmp_path / "member7" / "checkpoint.npz") == 2


def test_other_settings_data_or_writers_never_touch_a_run(
    gan_run, motion_records, tmp_path, capsys
):
    folder = shutil.copytree(gan_run, tmp_path / "run")
    same = options(motion_records, folder, image_mm=4, average_decay=0.5, learning_rate=0.01)
    assert "--seed was 0 and is now 1" in refusal(main, capsys, **same, seed=1)
    other = shutil.copytree(motion_records.folder, tmp_path / "other")
    manifest = json.loads((other / "manifest.json").read_text())
    manifest["patients"][0]["shard"]["checksums"][1] += 1
    (other / "manifest.json").write_text(json.dumps(manifest))
    assert "records differ" in refusal(main, capsys, **same | {"data": other})
    assert "is no run" in refusal(main, capsys, **same | {"run_dir": other})
    assert (folder / "run.json").read_text() == (gan_run / "run.json").read_text()
    with exclusive(folder / "member7"):
        assert "another process" in refusal(main, capsys, **same | {"steps": 4})
    assert_same_checkpoint(folder / "member7/checkpoint.npz", gan_run / "member7/checkpoint.npz")


def test_scale_and_priors_come_from_training_patients(gan_run, motion_records):
    run = Run.open(gan_run, "cgan")
    fields = np.stack([motion_records.fields(name) for name in run.split["train"]])
    assert run.model["scale_mm"] == np.abs(fields).max()
    assert [(one["index"], one["size"]) for one in run.model["members"]] == [(3, 12), (7, 28)]


def test_tensorboard_shows_losses_accuracies_pictures_and_settings(gan_run):
    tags = EventAccumulator(str(gan_run / "member7")).Reload().Tags()["tensors"]
    assert set(tags) == {
        *(f"loss/{name}" for name in ("discriminator", "generator_adversarial", "generator_l2")),
        *("loss/conditioner", "accuracy/real", "accuracy/fake", "fields", "conditioner"),
        *("diversity_mm/generated", "diversity_mm/simulated", "settings"),
    }
