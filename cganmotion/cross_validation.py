"""Section 4's experiment: K folds of patients, over a chosen set of models."""

import hashlib
import math
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path

from cganmotion import training
from cganmotion.evaluation.baselines import NoMotion, PopulationPca
from cganmotion.evaluation.report import write_figures, write_report
from cganmotion.evaluation.scores import Score, score_patients
from cganmotion.extensions.basis_training import train_basis
from cganmotion.gan.groups import GROUPS
from cganmotion.loading import load_model
from cganmotion.model import MotionModel
from cganmotion.runs import split_of
from cganmotion.settings import BasisSettings, Experiment, Folds, GanSettings, Scoring
from cganmotion.workers import Task, task_runner
from data_tools.errors import InputError
from data_tools.io.files import read_json, visible, write_json
from data_tools.io.outputs import atomic_folder, exclusive
from data_tools.motion_records import MotionRecords
from data_tools.settings import Execution
from data_tools.training.runs import RUN_FILE

REPORT = "report"
_BASELINES = ("pca", "none")


def settings_for(model: str, gan: GanSettings, experiment: Experiment) -> Folds:
    """The ensemble and the single GAN take as many steps in all; `gan` may describe either."""
    folds = {item.name: getattr(gan, item.name) for item in fields(Folds)}
    if model in _BASELINES:
        return Folds(**folds)
    if model == "basis":
        steps, modes = experiment.basis_steps, experiment.basis_modes
        return BasisSettings(**folds, steps=steps, modes=modes, seed=gan.seed)
    if model == "single" and gan.ensemble:
        gan = replace(gan, steps=GROUPS * gan.steps + gan.shared_steps, shared_steps=0)
    elif model == "ensemble" and not gan.ensemble:
        gan = replace(gan, steps=math.ceil(gan.steps / GROUPS))
    if model == "unconditioned":
        return replace(gan, conditioned=False)
    return replace(gan, ensemble=model == "ensemble", conditioned=True)


def cross_validate(
    records: MotionRecords,
    folder: Path | str,
    gan: GanSettings,
    experiment: Experiment,
    execution: Execution = Execution(),
) -> str:
    """Trains and scores whatever is not yet done, writes the report and returns its tables."""
    folder = Path(folder)
    if gan.folds < 2:
        raise InputError("--folds: cross-validation needs at least 2.")
    if folder.exists() and any(not p.name.startswith(("fold", REPORT)) for p in visible(folder)):
        what = "is one run" if (folder / RUN_FILE).exists() else "holds other files"
        raise InputError(f"{folder}: {what}. Choose a new --run_dir for the experiment.")
    # Workers start in other directories.
    records, folder = MotionRecords(records.folder.resolve()), folder.resolve()
    asked = Scoring(**{item.name: getattr(experiment, item.name) for item in fields(Scoring)})
    masks = None
    if asked.glands:
        masks = _digest(records, asked.glands, asked.labels)
        asked = replace(asked, glands=asked.glands.resolve())
    first: list[Task] = []
    members: list[Task] = []
    scoring: list[Task] = []
    folds = sorted(set(experiment.only_folds)) or range(gan.folds)
    for fold in folds:
        for model in dict.fromkeys([*experiment.models, "none"]):
            settings = settings_for(model, replace(gan, fold=fold), experiment)
            split_of(records, settings)
            model_folder = folder / f"fold{fold}" / model
            if isinstance(settings, GanSettings):
                run = training.start_run(records, model_folder, settings)
                first.append(partial(training.train_shared, run, records, execution))
                members += [
                    partial(training.train_member, run, records, member, execution)
                    for member in run.members
                ]
            elif isinstance(settings, BasisSettings):
                first.append(partial(train_basis, records, model_folder, settings, execution))
            scoring.append(
                partial(_scores, records, model_folder, settings, asked, masks, gan.seed)
            )
    with task_runner(experiment.scheduler) as run_all:
        run_all(first)
        run_all(members)
        scores = [one for scored in run_all(scoring) for one in scored]
    with atomic_folder(folder / REPORT, replaces="cross-validation") as report:
        if shown := [name for name in ("ensemble", "single") if name in experiment.models]:
            runs = folder / f"fold{folds[0]}"
            example = load_model(runs / shown[0])
            compared = "unconditioned" in experiment.models
            other = load_model(runs / "unconditioned") if compared else None
            tested = example.run.split["test"]
            write_figures(example, records, tested, report, asked, gan.seed, other)
        return write_report(scores, report, experiment.samples, records.synthetic)


def _digest(records: MotionRecords, glands: Path, labels: tuple[str, ...]) -> str:
    """Reads every mask, so that a missing one is named before any training."""
    digest = hashlib.sha256()
    for patient in records.patients:
        digest.update(records.gland(patient, glands, labels).points_inside().tobytes())
    return digest.hexdigest()


def _scores(
    records: MotionRecords,
    folder: Path,
    settings: Folds,
    scoring: Scoring,
    masks: str | None,
    seed: int,
) -> list[Score]:
    """Kept in the model's folder, with all that they depend on."""
    path, split = folder / "scores.json", split_of(records, settings)
    key = {**asdict(settings), **asdict(scoring), "data": records.fingerprint, "sample_seed": seed}
    key |= {"glands": masks, "labels": list(scoring.labels)}
    with exclusive(folder):
        if not path.exists() or read_json(path).get("key") != key:
            model: MotionModel
            if folder.name == "pca":
                model = PopulationPca.fit(records, split["train"])
            else:
                model = NoMotion(records.grids) if folder.name == "none" else load_model(folder)
            rows = list(map(asdict, score_patients(model, records, split["test"], scoring, seed)))
            write_json(path, {"key": key, "scores": rows})
        return [Score(**row) for row in read_json(path)["scores"]]
