"""Trains the ensemble into a run folder, one member at a time."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np

from cganmotion import MotionGan
from cganmotion.evaluation.curves import motion_report
from cganmotion.evaluation.figures import conditioner_figure
from cganmotion.gan import groups
from cganmotion.runs import GanRun, Member, split_of
from cganmotion.settings import GanSettings
from data_tools.motion_records import MotionRecords
from data_tools.settings import Execution
from data_tools.training.callbacks import Report
from data_tools.training.checkpoints import CHECKPOINT, load_weights
from data_tools.training.devices import strategy_for
from data_tools.training.jobs import TrainingJob, copy_weights

log = logging.getLogger(__name__)

SHARED = "shared"
_EVERY_GROUP = list(range(groups.GROUPS))


def start_run(
    records: MotionRecords,
    folder: Path | str,
    settings: GanSettings,
    init_from: Path | str | None = None,
) -> GanRun:
    """Fixes the split, the scale and the members, from training patients alone."""
    resumed = GanRun.begun_in(folder)
    settings = settings.completed(resumed.settings if resumed else None)
    split = split_of(records, settings)
    labels = np.concatenate([records.groups[patient] for patient in split["train"]])
    members = [Member(0, _EVERY_GROUP, len(labels))]
    if settings.ensemble:
        members = groups.partition(labels, smallest=settings.batch_size)
    scale_mm, source = records.scale_mm(split["train"]), None
    if init_from:
        source = GanRun.open(init_from)
        source.require_grids(records)
        _inherit(MotionGan(settings, records.grids), source)
        # G's output means what it meant there, unless these fields would not fit its tanh.
        scale_mm = max(scale_mm, source.scale_mm)
    return GanRun.start(
        folder,
        records,
        source,
        settings=settings,
        split=split,
        grids=records.grids,
        training_images=[records.image_hashes[patient] for patient in split["train"]],
        signatures=records.seen(split["train"]).signatures,
        scale_mm=scale_mm,
        members=members,
    )


def train_cgan(
    records: MotionRecords,
    folder: Path | str,
    settings: GanSettings,
    execution: Execution = Execution(),
    member: int | None = None,
    *,
    init_from: Path | str | None = None,
    callbacks: Sequence[keras.callbacks.Callback] = (),
) -> GanRun:
    """Trains or resumes every member, or the one given. `callbacks` join each member's `fit`."""
    run = start_run(records, folder, settings, init_from)
    if settings.ensemble:
        labels = np.concatenate([records.groups[patient] for patient in run.split["train"]])
        log.info(groups.describe(run.members, labels))
    chosen = [one for one in run.members if member in (None, one.index)]
    if not chosen:
        log.warning("This run has no member %d, so there is nothing to train.", member)
        return run
    jobs = [(TrainingJob(run, SHARED, settings.shared_steps, execution, callbacks), _EVERY_GROUP)]
    jobs += [
        (TrainingJob(run, m.name, settings.steps, execution, callbacks), m.groups) for m in chosen
    ]
    for index, (job, its_groups) in enumerate(jobs):
        later_steps = sum(later.steps_left for later, _ in jobs[index + 1 :])
        _train(run, records, replace(job, later_steps=later_steps), its_groups)
    return run


def train_shared(run: GanRun, records: MotionRecords, execution: Execution) -> None:
    """Beyond the paper: one GAN on every group, which the members then start from."""
    _train(
        run, records, TrainingJob(run, SHARED, run.settings.shared_steps, execution), _EVERY_GROUP
    )


def train_member(run: GanRun, records: MotionRecords, member: Member, execution: Execution) -> None:
    """After `train_shared`."""
    _train(
        run, records, TrainingJob(run, member.name, run.settings.steps, execution), member.groups
    )


def _train(run: GanRun, records: MotionRecords, job: TrainingJob, its_groups: list[int]) -> None:
    if not job.steps_left:
        return
    with strategy_for(job.execution, run.settings.batch_size).scope():
        gan = MotionGan(run.settings, run.grids, groups=its_groups)
    gan.scale_mm.assign(run.scale_mm)
    model = gan.motion_model()

    def start() -> None:
        if run.settings.shared_steps and job.name != SHARED:
            load_weights(gan, run.folder / SHARED / CHECKPOINT)
            gan.step.assign(0)
        elif run.inherited:
            _inherit(gan, GanRun.open(run.inherited.folder))

    def report(_: int) -> Report:
        curves = motion_report(model, records, run, its_groups)
        patient = run.split["train"][0]
        if (features := model.conditioning(records.image(patient))) is not None:
            curves["conditioner"] = conditioner_figure(records, {patient: features})
        return curves

    job.fit(
        gan,
        lambda: gan.dataset(records, run.split["train"]),
        report,
        start=start,
        inference=gan.sampler,
    )


def _inherit(gan: MotionGan, source: GanRun) -> None:
    """From the source's member that has most groups in common. Optimizers start afresh.

    The shipped run has no discriminator.
    """
    member = max(source.members, key=lambda one: (len({*one.groups} & {*gan.groups}), one.size))
    model = source.trained_model(member.name, source.settings.steps)
    trained = MotionGan(source.settings, source.grids)
    if source.is_shipped:
        load_weights(trained.sampler, model)
    else:
        trained.compile()
        load_weights(trained, model.with_name(CHECKPOINT))
    networks = trained.networks | trained.sampler.networks
    for name, network in [*gan.networks.items(), *gan.sampler.networks.items()]:
        if not (source.is_shipped and name == "discriminator"):
            copy_weights(networks[name], network, source.name)
