"""Finds each training patient's basis, and teaches the U-Net to predict it."""

from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import ops
from scipy.linalg import block_diag, orthogonal_procrustes, polar

from cganmotion.augmentation import move_fields, move_images, random_affines
from cganmotion.baselines import population_fields
from cganmotion.basis import KIND, NETWORK, POPULATION, BasisNet
from cganmotion.batches import network_image
from cganmotion.model import describe_data, split_of
from cganmotion.pca import principal_modes
from cganmotion.settings import BasisSettings
from data_tools.checkpoints import CHECKPOINT, save_arrays, saved_step
from data_tools.errors import InputError
from data_tools.motion_records import MotionRecords
from data_tools.nn import Tensor, loop
from data_tools.nn.updates import Trainer
from data_tools.runs import Run
from data_tools.settings import Execution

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
            *(_own_basis(records.fields(patient), shapes) for patient in patients), strict=True
        )
        shapes = np.mean(bases, axis=0)[1:]
    return np.stack([np.concatenate(one, axis=-1) for one in bases]), np.concatenate(coefficients)


def _own_basis(fields: np.ndarray, shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and modes (1 + modes, X, Y, Z, 3), and the coefficients (simulations, modes)."""
    mean = fields.mean(axis=0)
    centred = (fields - mean).reshape(len(fields), -1)
    # Within a patient, plain projections are nearly collinear and a regression on them explodes.
    # These are the white coefficients that fit best, by orthogonal Procrustes.
    coefficients = len(fields) ** 0.5 * polar(centred @ shapes.reshape(len(shapes), -1).T)[0]
    own = coefficients.T @ centred / len(fields)
    return np.concatenate([mean[None], own.reshape(shapes.shape)]), coefficients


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
        super().__init__("float32", settings.seed)
        self.network = BasisNet(settings, size)
        rate = keras.optimizers.schedules.CosineDecay(settings.learning_rate, settings.steps)
        self.register(self.network, keras.optimizers.Adam(rate))

    def train_step(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        with tf.GradientTape() as tape:
            errors = self.network(batch["image"], training=True) - batch["departure"]
            # Coefficients have unit variance, so this is the expected RMSE of a sample.
            squares = ops.reshape(ops.square(errors), (errors.shape[0], -1))
            loss = ops.mean(ops.sqrt(errors.shape[-1] * ops.mean(squares, axis=1) + 1e-8))
        self.descend(self.network, loss, tape)
        return {"loss/rmse_mm": loss}


def train_basis(
    records: MotionRecords,
    folder: Path,
    settings: BasisSettings,
    execution: Execution = Execution(),
) -> Run:
    split = split_of(records, settings)
    _require_simulations(records, split["train"], settings.modes)
    run = Run.start(folder, KIND, settings, records, split, describe_data(records, split["train"]))
    if saved_step(folder / NETWORK / CHECKPOINT) >= settings.steps:
        return run
    bases, coefficients = patient_bases(records, split["train"], settings.modes)
    average, size, mm = bases.mean(axis=0), records.grids.field_size, records.grids.field_mm
    mirror = mirror_of(bases)
    population = {"average": average, "coefficients": coefficients, "mirror": mirror}
    save_arrays(folder / POPULATION, population)
    images = np.stack([network_image(records.image(name).array, size) for name in split["train"]])
    if mirror.size:
        images = np.concatenate([images, images[:, ::-1]])
        bases = np.concatenate([bases, bases[:, ::-1] @ mirror])

    def batch_at(step: int) -> loop.Batch:
        rng = np.random.default_rng([settings.seed, step])
        chosen = rng.integers(len(images), size=settings.batch_size)
        affines = random_affines(rng, settings.batch_size, settings)
        return {
            "image": move_images(images[chosen], *affines, mm),
            "departure": move_fields(bases[chosen], *affines, mm) - average,
        }

    with loop.strategy_for(execution, settings.batch_size).scope():
        trainer = BasisTrainer(settings, size)
    loop.train(
        trainer,
        batch_at,
        lambda _: {},
        folder=folder / NETWORK,
        steps=settings.steps,
        execution=execution,
        description=run.describe(),
        report_every=settings.steps,
    )
    return run
