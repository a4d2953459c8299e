import json
import shutil
import signal
import subprocess
import sys
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

from cganmotion import MotionGan
from cganmotion.commands import eval_cgan, train_basis
from cganmotion.commands.train_cgan import main
from cganmotion.loading import load_model
from cganmotion.runs import GanRun
from cganmotion.settings import GanSettings
from cganmotion.training import train_cgan
from data_tools.errors import InputError
from data_tools.io.outputs import exclusive
from data_tools.training.checkpoints import CHECKPOINT, MODEL, saved_step
from tests.helpers import (
    ROOT,
    TINY_GAN,
    assert_same_checkpoint,
    flags,
    read_rows,
    refusal,
    saved_arrays,
    summaries,
)


def options(records, folder, **changes):
    return {**TINY_GAN, "data": records.folder, "run_dir": folder, "member": 7, **changes}


@pytest.mark.skipif(tf.config.list_physical_devices("GPU") != [], reason="A GPU does not repeat.")
def test_ctrl_c_and_kill_resume_to_the_weights_of_an_unbroken_run(motion_records, tmp_path):
    def command(name):
        values = options(motion_records, tmp_path / name, steps=150, checkpoint_every=10)
        return [sys.executable, ROOT / "bin" / "train_cgan", *flags(**values)]

    checkpoint = tmp_path / "broken" / "member7"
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
    assert_same_checkpoint(checkpoint, tmp_path / "whole" / "member7")


def test_a_non_finite_loss_leaves_the_last_checkpoint(
    motion_records, tmp_path, monkeypatch, capsys
):
    read = MotionGan.dataset

    def poisoned(step, batch):
        return batch | {"field": batch["field"] * tf.where(step == 3, np.nan, 1.0)}

    monkeypatch.setattr(MotionGan, "dataset", lambda *given: read(*given).enumerate().map(poisoned))
    message = refusal(
        main, capsys, **options(motion_records, tmp_path, steps=9, checkpoint_every=2)
    )
    assert "not finite by step 4" in message
    assert saved_step(tmp_path / "member7") == 2


def test_other_settings_data_or_writers_never_touch_a_run(
    gan_run, motion_records, tmp_path, capsys
):
    folder = shutil.copytree(gan_run, tmp_path / "run")
    same = options(motion_records, folder, image_mm=4, average_decay=0.5, learning_rate=0.01)
    same |= {"cosine_decay": False}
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
    assert_same_checkpoint(folder / "member7", gan_run / "member7")


def test_scale_and_priors_come_from_training_patients(gan_run, motion_records):
    run = GanRun.open(gan_run)
    fields = np.stack([motion_records.fields(name) for name in run.split["train"]])
    assert run.scale_mm == np.abs(fields).max()
    assert [(one.index, one.size) for one in run.members] == [(3, 12), (7, 28)]


def test_a_damaged_record_stops_training(motion_records, tmp_path, capsys):
    records = shutil.copytree(motion_records.folder, tmp_path / "records")
    for shard in motion_records.shards.values():
        content = bytearray((records / shard.file).read_bytes())
        for offset in shard.offsets[3:5]:
            content[offset + 500] ^= 1
        (records / shard.file).write_bytes(content)
    values = options(motion_records, tmp_path / "run", data=records, steps=200)
    assert "is damaged" in refusal(main, capsys, **values)


def test_the_log_and_tensorboard_say_what_is_running_and_how_it_goes(
    motion_records, tmp_path, capsys
):
    values = options(motion_records, tmp_path, steps=45, validation_patients=1)
    del values["member"]
    assert main(flags(**values)) == 0
    log = capsys.readouterr().err
    assert "in float32, with XLA" in log and "the 50 that are left in all take" in log
    found = summaries(tmp_path / "member7")
    curves = ("generalisability_mm", "specificity_mm", "spread_mm", "simulated_spread_mm")
    assert set(found) - {"_hparams_/session_start_info"} == {
        *(f"loss/{name}" for name in ("discriminator", "generator_adversarial", "generator_l2")),
        *(
            "loss/conditioner",
            "accuracy/real",
            "accuracy/fake",
            "fields",
            "conditioner",
            "settings",
        ),
        *(f"gradient_norm/{name}" for name in ("discriminator", "generator", "conditioner")),
        *(f"{part}/{name}" for part in ("train", "validation") for name in curves),
    }
    assert [event.step for event in found["fields"]] == [9, 18, 27, 36, 45]
    assert [event.step for event in found["loss/conditioner"]] == [20, 40, 45]
    assert b"minibatch_features" in next((tmp_path / "member7").glob("events*")).read_bytes()
    assert "_hparams_/session_start_info" in found


def first_weights(motion_records, folder, **changes):
    """Each job's generator and Adam's step count as its training begins."""
    begun = []

    class Watch(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            iterations = int(self.model.generator_optimizer.iterations)
            begun.append((self.model.generator.get_layer("projection").kernel.numpy(), iterations))

    init_from, settings = changes.pop("init_from", None), GanSettings(**TINY_GAN | changes)
    train_cgan(motion_records, str(folder), settings, init_from=init_from, callbacks=[Watch()])
    return begun


def projection(path):
    return next(one for one in saved_arrays(path).values() if one.shape == (6, 8))


def test_members_start_apart_or_else_from_the_shared_gan(motion_records, tmp_path):
    (first, _), (second, _) = first_weights(motion_records, tmp_path / "apart", steps=1)
    assert not np.array_equal(first, second)
    _, *members = first_weights(motion_records, tmp_path / "run", steps=1, shared_steps=2)
    assert [saved_step(tmp_path / "run" / job) for job in ("shared", "member3")] == [2, 1]
    for kernel, _ in members:
        np.testing.assert_array_equal(kernel, projection(tmp_path / "run/shared" / MODEL))
    assert [iterations for _, iterations in members] == [2, 2]


def test_init_from_takes_each_members_weights_and_remembers_its_patients(
    gan_run, motion_records, tmp_path, capsys
):
    begun = first_weights(motion_records, tmp_path / "a", steps=1, fold=1, init_from=gan_run)
    for (kernel, iterations), member in zip(begun, ("member3", "member7"), strict=True):
        np.testing.assert_array_equal(kernel, projection(gan_run / member / MODEL))
        assert iterations == 0
    assert "--init_from saw" in refusal(eval_cgan.main, capsys, ckpt=tmp_path / "a")
    values = options(motion_records, tmp_path / "b", fold=0, steps=1, init_from=tmp_path / "a")
    assert "other layers or widths" in refusal(main, capsys, **values | {"noise_size": 7})
    assert not (tmp_path / "b").exists()
    assert main(flags(**values)) == 0
    assert set(GanRun.open(tmp_path / "b").inherited.patients) == set(motion_records.patients)
    assert "--init_from was" in refusal(main, capsys, **values | {"init_from": ""})


def test_the_basis_model_starts_from_another_and_has_validation_curves(
    basis_run, motion_records, tmp_path
):
    values = {"data": motion_records.folder, "folds": 3, "steps": 2, "channels": 2, "modes": 4}
    values |= {"learning_rate": 0, "validation_patients": 1}
    assert train_basis.main(flags(**values, run_dir=tmp_path, init_from=basis_run)) == 0
    heads = [
        load_model(one).network.get_layer("head").kernel.numpy() for one in (basis_run, tmp_path)
    ]
    assert heads[0].any() and np.array_equal(*heads)
    # The first run learnt from the patient who is now set aside.
    assert "validation/specificity_mm" not in summaries(tmp_path / "network")
    assert train_basis.main(flags(**values, run_dir=tmp_path / "anew")) == 0
    assert len(summaries(tmp_path / "anew/network")["validation/specificity_mm"]) == 2


@pytest.mark.parametrize(
    ("ablation", "label", "members"),
    [
        ({"ensemble": False}, "The paper's single GAN", 1),
        ({"conditioned": False}, "The paper's unconditioned ensemble", 2),
    ],
)
def test_each_ablation_takes_out_its_one_thing(ablation, label, members, motion_records, tmp_path):
    run = train_cgan(motion_records, tmp_path, GanSettings(**TINY_GAN | ablation))
    assert len(run.members) == members and sum(one.size for one in run.members) == 40
    model = load_model(tmp_path)
    one, other = (next(model.chunks(motion_records.image(p), 2, 0)) for p in ("case0", "case1"))
    assert np.array_equal(one, other) == ("conditioned" in ablation)
    assert eval_cgan.main(flags(ckpt=tmp_path, samples=5)) == 0
    assert read_rows(tmp_path / "evaluation/patients.csv")[0]["model"] == label


def test_ckpt_is_the_run_a_folder_in_it_or_a_checkpoint_and_no_other_file(gan_run, tmp_path):
    folder = shutil.copytree(gan_run, tmp_path / "run")
    for inside in (".", "member3", f"member3/{CHECKPOINT}", f"member7/{MODEL}", "run.json"):
        assert GanRun.open(f"{folder}/{inside}").folder == folder
    shutil.copy(folder / "member3" / MODEL, folder / "member3/older.weights.h5")
    for inside in ("member3/older.weights.h5", "member9"):
        with pytest.raises(InputError, match="is not a run"):
            GanRun.open(folder / inside)
