"""Trains the ensemble into a run folder, one member at a time."""

import logging
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from cganmotion import groups
from cganmotion.batches import MotionBatches
from cganmotion.ensemble import KIND, members_of
from cganmotion.figures import conditioner_figure, samples_figure
from cganmotion.gan import MotionGan
from cganmotion.model import describe_data, split_of
from cganmotion.settings import GanSettings
from data_tools.checkpoints import CHECKPOINT, restore, saved_step
from data_tools.errors import InputError
from data_tools.motion_records import MotionRecords
from data_tools.nn import loop
from data_tools.runs import Run
from data_tools.settings import Execution

log = logging.getLogger(__name__)

SHARED = "shared"
_REPORT_EVERY = 500


def start_run(records: MotionRecords, folder: Path, settings: GanSettings) -> Run:
    """Fixes the split, the scale and the members, from training patients alone."""
    split = split_of(records, settings)
    labels = np.concatenate([records.groups[patient] for patient in split["train"]])
    members = [groups.Member(0, list(range(groups.GROUPS)), len(labels))]
    if settings.ensemble:
        members = groups.partition(labels, smallest=settings.batch_size)
    seen = replace(records.grids, image_mm=settings.image_mm or records.grids.image_mm)
    model = {
        **describe_data(records, split["train"]),
        "image_size": seen.image_size,
        "scale_mm": max(records.peaks_mm[patient] for patient in split["train"]),
        "members": [asdict(member) for member in members],
    }
    if not model["scale_mm"]:
        raise InputError(f"{records.folder}: every training field is zero.")
    return Run.start(folder, KIND, settings, records, split, model, extendable=True)


def train_cgan(
    records: MotionRecords,
    folder: Path,
    settings: GanSettings,
    execution: Execution = Execution(),
    member: int | None = None,
) -> Run:
    """Trains or resumes every member, or the one given."""
    run = start_run(records, folder, settings)
    members = members_of(run)
    if settings.ensemble:
        labels = np.concatenate([records.groups[patient] for patient in run.split["train"]])
        log.info(groups.describe(members, labels))
    chosen = [one for one in members if member in (None, one.index)]
    if not chosen:
        log.warning("This run has no member %d, so there is nothing to train.", member)
    for one in chosen:
        train_member(run, records, one, execution)
    return run


def train_shared(run: Run, records: MotionRecords, execution: Execution) -> None:
    """Beyond the paper: one GAN on every group, which the members then start from."""
    everything = list(range(groups.GROUPS))
    _train(run, records, SHARED, everything, run.settings["shared_steps"], execution)


def train_member(
    run: Run, records: MotionRecords, member: groups.Member, execution: Execution
) -> None:
    train_shared(run, records, execution)
    _train(run, records, member.name, member.groups, run.settings["steps"], execution)


def _train(
    run: Run, records: MotionRecords, name: str, own: list[int], steps: int, execution: Execution
) -> None:
    if saved_step(run.folder / name / CHECKPOINT) >= steps:
        return
    settings = run.settings_as(GanSettings)
    batches = MotionBatches(
        records, run.split["train"], own, settings, run.model["image_size"], run.model["scale_mm"]
    )
    with loop.strategy_for(execution, settings.batch_size).scope():
        gan = MotionGan(settings, records.grids.field_size, batches.stream)
    if settings.shared_steps and name != SHARED:
        restore(run.folder / SHARED / CHECKPOINT, gan.state())
    loop.train(
        gan,
        batches,
        lambda _: _report(gan, batches),
        folder=run.folder / name,
        steps=steps,
        execution=execution,
        description=run.describe(),
        report_every=_REPORT_EVERY,
    )


def _report(gan: MotionGan, batches: MotionBatches) -> loop.Report:
    """The same noise and the same training patient each time, so that reports compare."""
    records, patient = batches.records, batches.examples[0][0]
    sampler, image = gan.average or gan.sampler, batches.image(patient)[None]
    noise = np.random.default_rng(0).standard_normal((16, gan.settings.noise_size), np.float32)
    fields = batches.scale_mm * sampler(noise, image).numpy()
    real = records.fields(patient, [i for name, i in batches.examples if name == patient][:64])
    report: loop.Report = {
        "diversity_mm/generated": float(np.sqrt(fields.var(axis=0).sum(axis=-1).mean())),
        "diversity_mm/simulated": float(np.sqrt(real.var(axis=0).sum(axis=-1).mean())),
        "fields": samples_figure(records, {patient: (real[0], fields[:3])}),
    }
    if sampler.conditioner:
        features = np.asarray(sampler.conditioner.features(image), np.float32)
        report["conditioner"] = conditioner_figure(image[0, ..., 0], features[0])
    return report
