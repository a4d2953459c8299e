"""Section 4's evaluation on held-out patients, and its report."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from cganmotion.evaluation.baselines import NoMotion, PopulationPca
from cganmotion.evaluation.figures import box_plots, samples_figure
from cganmotion.evaluation.metrics import NearestErrors
from cganmotion.model import MotionModel, TrainedModel
from data_tools.errors import InputError, Problems
from data_tools.geometry import jacobian_determinants
from data_tools.io.files import atomic_folder, write_json
from data_tools.io.synthetic import NOTICE
from data_tools.motion_records import MotionRecords
from data_tools.reporting.figures import save_figure
from data_tools.reporting.significance import format_test, paired_test
from data_tools.reporting.tables import markdown_table, write_csv

log = logging.getLogger(__name__)

ERRORS = {"generalisability_mm": "Generalisability", "specificity_mm": "Specificity"}


@dataclass(frozen=True)
class Score:
    model: str
    patient: str
    generalisability_mm: float
    specificity_mm: float
    folded_share: float  # Of the voxels of the first chunk of samples.


def score(
    model: MotionModel,
    records: MotionRecords,
    patient: str,
    samples: int,
    seed: int,
    image_of: str | None = None,
) -> Score:
    """`image_of` conditions on another patient's MR, which shows how much the MR is used."""
    errors, folded = NearestErrors(records.fields(patient)), None
    # Every sample of no motion is the same.
    count = 1 if isinstance(model, NoMotion) else samples
    for chunk in model.chunks(records.image(image_of or patient), count, seed):
        errors.add(chunk)
        if folded is None:
            folded = float((jacobian_determinants(chunk, records.grids.field_mm) <= 0).mean())
    label = f"{model.label}, another's MR" if image_of else model.label
    return Score(label, patient, errors.generalisability, errors.specificity, folded or 0.0)


def held_out(
    model: TrainedModel, records: MotionRecords, part: str = "test", named: Sequence[str] = ()
) -> list[str]:
    """The patients to score: those named, the run's own `part`, or all of other records."""
    run = model.run
    run.require_grids(records)
    same_cohort = set(run.split["train"]) <= set(records.patients) and run.split[part]
    same_data = records.fingerprint == run.data_fingerprint or same_cohort
    patients = list(named) or (run.split[part] if same_data else records.patients)
    names, hashes = run.known_patients()
    trained = {p for p in records.patients if p in names or records.image_hashes[p] in hashes}
    if run.inherited and not named and (known := trained & set(patients)):
        log.warning(
            "Leaving out %s, whom this run or its --init_from saw.", ", ".join(sorted(known))
        )
        patients = [patient for patient in patients if patient not in known]
    if not patients:
        raise InputError(
            f"{run.folder}: has no {part} patients. Pass --data with records of other patients."
        )
    problems = Problems()
    for patient in patients:
        with problems.gather():
            if patient not in records.patients:
                raise InputError(f"{records.folder}: has no patient {patient}.")
            if patient in trained:
                raise InputError(
                    f"{records.folder}: {patient} has the name or the MR of a training patient "
                    f"of {run.folder}, so cannot be scored as held out."
                )
    problems.raise_if_any("Choose patients with --patients.")
    return patients


def evaluate(
    model: TrainedModel,
    records: MotionRecords,
    patients: Sequence[str],
    output: Path | str,
    *,
    samples: int = 10_000,
    seed: int = 0,
    swap_images: bool = False,
) -> str:
    """Scores the model and both baselines, writes the report and returns its table."""
    run = model.run
    with atomic_folder(Path(output), replaces="motion evaluation") as partial:
        models = [model, PopulationPca.of_run(run, records.folder), NoMotion(records.grids)]
        scores = []
        for index, patient in enumerate(tqdm(patients, "Scoring", unit="patient")):
            scores += [score(one, records, patient, samples, seed) for one in models]
            if swap_images and len(patients) > 1:
                scores.append(score(model, records, patient, samples, seed, patients[index - 1]))
        examples = {
            name: (records.fields(name, [0])[0], next(model.chunks(records.image(name), 3, seed)))
            for name in patients[:3]
        }
        save_figure(samples_figure(records, examples), partial / "samples.png")
        return write_report(scores, partial, samples, run.synthetic)


def write_report(scores: Sequence[Score], folder: Path, samples: int, synthetic: bool) -> str:
    labels = list(dict.fromkeys(one.model for one in scores))
    ordered = sorted(scores, key=lambda one: one.patient)
    values = {
        measure: {
            label: [getattr(one, measure) for one in ordered if one.model == label]
            for label in labels
        }
        for measure in (*ERRORS, "folded_share")
    }
    summary = {
        label: {measure: _summary(values[measure][label]) for measure in values} for label in labels
    }
    tests = [
        {"models": [a, b], **{m: paired_test(values[m][a], values[m][b]) for m in ERRORS}}
        for a, b in combinations(labels, 2)
    ]
    rows = [asdict(one) for one in scores]
    write_csv(folder / "patients.csv", [{**row, "synthetic": synthetic} for row in rows])
    content = {"synthetic": synthetic, "samples": samples, "models": summary}
    write_json(folder / "metrics.json", {**content, "paired_t_tests": tests, "patients": rows})
    figure = box_plots({title: values[measure] for measure, title in ERRORS.items()})
    figure.suptitle(NOTICE if synthetic else "")
    save_figure(figure, folder / "box_plots.png")
    text = _tables(summary, tests, len(scores) // len(labels), samples)
    text += f"\n\n{NOTICE}" if synthetic else ""
    (folder / "table.md").write_text(text + "\n", encoding="utf-8")
    return text


def _summary(values: Sequence[float]) -> dict[str, float]:
    low, median, high = map(float, np.percentile(values, [25, 50, 75]))
    spread = float(np.std(values, ddof=1)) if len(values) > 1 else 0.0
    return {"median": median, "mean": float(np.mean(values)), "sd": spread, "q1": low, "q3": high}


def _tables(summary: dict[str, Any], tests: list[dict[str, Any]], count: int, samples: int) -> str:
    medians = markdown_table(
        ["Model", *ERRORS.values(), "Folded voxels"],
        [
            [label, *("{median:.2f} ± {sd:.2f}".format(**one[measure]) for measure in ERRORS)]
            + [f"{one['folded_share']['mean']:.3%}"]
            for label, one in summary.items()
        ],
    )
    compared = markdown_table(
        ["Mean difference, paired t-test", *ERRORS.values()],
        [
            [" − ".join(test["models"]), *(format_test(test[measure]) for measure in ERRORS)]
            for test in tests
            if NoMotion.label not in test["models"]
        ],
    )
    caption = f"RMSE in mm: median ± SD over {count} held-out patients, {samples:,} samples each."
    return f"{caption}\n\n{medians}\n\n{compared}"
