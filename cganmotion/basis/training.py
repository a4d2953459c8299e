"""Finds each training patient's basis, and teaches the U-Net to predict it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops
from scipy.linalg import block_diag, orthogonal_procrustes, polar

from cganmotion.basis.model import (
    NETWORK,
    POPULATION,
    BasisModel,
    BasisSampler,
    build_basis_network,
)
from cganmotion.evaluation.baselines import population_fields
from cganmotion.evaluation.curves import motion_report
from cganmotion.gan.augmentation import move_fields, move_images, random_affines
from cganmotion.gan.layers import network_image
from cganmotion.pca import principal_modes
from cganmotion.runs import BasisRun, split_of
from cganmotion.settings import BasisSettings
from data_tools.errors import InputError
from data_tools.motion_records import MotionRecords
from data_tools.settings import Execution
from data_tools.training import Tensor
from data_tools.training.checkpoints import save_arrays
from data_tools.training.datasets import by_step, step_seeds
from data_tools.training.devices import strategy_for
from data_tools.training.jobs import Job, copy_weights
from data_tools.training.layers import seeded
from data_tools.training.trainer import Logs, Trainer

_ALIGNMENTS = 4


def _require_simulations(records: MotionRecords, patients: Sequence[str], modes: int) -> None:
    for patient in patients:
        if records.count(patient) < 2 * (modes + 1):
            raise InputError(
                f"{records.folder}: {patient} has {records.count(patient)} simulations, and "
                f"--modes={modes} needs {2 * (modes + 1)}."
            )


def patient_bases(
    records: MotionRecords, patients: Sequence[str], modes: int
) -> tuple[np.ndarray, np.ndarray]:
    """Bases (patients, X, Y, Z, 3 (1 + modes)), and every simulation's coefficients.

    Coefficients are whitened projections on the population's modes, so a mode means the same
    thing in every patient. Regressing a patient's fields on them gives that patient's version,
    and the average of those versions gives better modes to project on.
    """
    _, shapes = principal_modes(population_fields(records, patients, centred=True), modes)
    for _ in range(_ALIGNMENTS):
        bases, coefficients = zip(
            *(_patient_basis(records.fields(patient), shapes) for patient in patients), strict=True
        )
        shapes = np.mean(bases, axis=0)[1:]
    return np.stack([np.concatenate(one, axis=-1) for one in bases]), np.concatenate(coefficients)


def _patient_basis(fields: np.ndarray, shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and modes (1 + modes, X, Y, Z, 3), and the coefficients (simulations, modes)."""
    mean = fields.mean(axis=0)
    centred = (fields - mean).reshape(len(fields), -1)
    # Within a patient, plain projections are nearly collinear and a regression on them explodes.
    # These are the white coefficients that fit best, by orthogonal Procrustes.
    coefficients = len(fields) ** 0.5 * polar(centred @ shapes.reshape(len(shapes), -1).T)[0]
    modes = coefficients.T @ centred / len(fields)
    return np.concatenate([mean[None], modes.reshape(shapes.shape)]), coefficients


def mirror_of(bases: np.ndarray) -> np.ndarray:
    """M such that `basis[::-1] @ M` is the basis of a patient's left-right mirror image.

    It is empty if the population's motion is lopsided, since no mirror image is then a patient.
    """
    average, signs = bases.mean(axis=0), np.array([-1.0, 1, 1])
    vectors = average.reshape(*average.shape[:3], -1, 3)
    mirrored, plain = (
        np.moveaxis(one, 3, -1).reshape(-1, one.shape[3])[:, 1:]
        for one in (vectors[::-1] * signs, vectors)
    )
    # A mirrored mode is another mix of the modes: a push to the right becomes one to the left.
    mixing = block_diag(1, orthogonal_procrustes(mirrored, plain)[0])
    mirror = np.kron(mixing, np.diag(signs)).astype(np.float32)
    lopsided = np.square(average[::-1] @ mirror - average).mean()
    return mirror if lopsided < 0.25 * np.square(bases - average).mean() else mirror[:0]


class BasisTrainer(Trainer):
    def __init__(self, settings: BasisSettings, size: int) -> None:
        super().__init__([settings.seed])
        self.settings = settings
        self.basis = seeded(build_basis_network(settings, size), np.random.default_rng(self.seed))

    @property
    def networks(self) -> dict[str, keras.Model]:
        return {"basis": self.basis}

    def compile(self, **kwargs: Any) -> None:
        rate, steps = self.settings.learning_rate, self.settings.steps
        with self.distribute_strategy.scope():
            adam = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps))
        self.compile_networks({"basis": adam}, ["loss/rmse_mm"], {}, **kwargs)

    def run_step(self, batch: dict[str, Tensor], seed: Tensor, training: bool) -> Logs:
        with tf.GradientTape() as tape:
            errors = self.basis(batch["image"], training=training) - batch["departure"]
            # Coefficients have unit variance, so this is the expected RMSE of a sample.
            squares = ops.reshape(ops.square(errors), (ops.shape(errors)[0], -1))
            loss = ops.mean(ops.sqrt(errors.shape[-1] * ops.mean(squares, axis=1) + 1e-8))
        return {"loss/rmse_mm": loss} | (
            self.apply_gradients("basis", loss, tape) if training else {}
        )


def train_basis(
    records: MotionRecords,
    folder: Path | str,
    settings: BasisSettings,
    execution: Execution = Execution(),
    *,
    init_from: Path | str | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
) -> BasisRun:
    split, grids = split_of(records, settings), records.grids
    _require_simulations(records, split["train"], settings.modes)
    with strategy_for(execution, settings.batch_size).scope():
        trainer = BasisTrainer(settings, grids.field_size)
    source = BasisRun.open(init_from) if init_from else None
    if source:
        source.require_grids(records)
        copy_weights(BasisModel(source).network, trainer.basis, source.folder)
    hashes = [records.image_hashes[patient] for patient in split["train"]]
    run = BasisRun.start(
        folder, records, source, settings=settings, split=split, grids=grids, training_images=hashes
    )
    job = Job(run, NETWORK, settings.steps, execution, callbacks)
    if not job.steps_left:
        return run
    bases, coefficients = patient_bases(records, split["train"], settings.modes)
    average, mirror = bases.mean(axis=0), mirror_of(bases)
    population = {"average": average, "coefficients": coefficients, "mirror": mirror}
    save_arrays(run.folder / POPULATION, population)
    images = np.stack(
        [network_image(records.image(p).array, grids.field_size) for p in split["train"]]
    )
    if mirror.size:
        images = np.concatenate([images, images[:, ::-1]])
        bases = np.concatenate([bases, bases[:, ::-1] @ mirror])

    def batch_at(step: Tensor) -> dict[str, Tensor]:
        choice, motion = step_seeds([settings.seed], step, 2)
        chosen = tf.random.stateless_uniform(
            [settings.batch_size], choice, 0, len(images), tf.int32
        )
        affines = random_affines(motion, settings.batch_size, settings)
        return {
            "image": move_images(tf.gather(images, chosen), *affines, grids.field_mm),
            "departure": move_fields(tf.gather(bases, chosen), *affines, grids.field_mm) - average,
        }

    model = BasisSampler(trainer.basis, grids, **population)
    job.fit(
        trainer,
        lambda: by_step(batch_at, int(trainer.step.numpy())),
        lambda _: motion_report(model, records, split),
        inference=trainer.basis,
    )
    return run
