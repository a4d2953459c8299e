"""Seeded splits, always by patient."""

from collections.abc import Collection, Sequence

import numpy as np

from data_tools.errors import InputError


def fold_split(
    patients: Sequence[str], folds: int, fold: int, seed: int, validation: int = 0
) -> dict[str, list[str]]:
    """With one fold nobody is held out. `validation` patients are set aside from training."""
    if not fold < folds <= len(patients):
        raise InputError(
            f"--fold={fold} --folds={folds}: folds count from 0 and cannot outnumber the "
            f"{len(patients)} patients. Use --folds=1 to train on everyone."
        )
    names = sorted(patients)
    test = []
    if folds > 1:
        shuffled = _shuffled(names, seed)
        test = sorted(shuffled[i] for i in np.array_split(range(len(names)), folds)[fold])
    rest = _shuffled([name for name in names if name not in test], seed)
    if validation >= len(rest):
        raise InputError(f"--validation_patients={validation}: leaves nobody to train on.")
    train, aside = sorted(rest[validation:]), sorted(rest[:validation])
    return {"train": train, "validation": aside, "test": test}


def three_way_split(
    patients: Sequence[str],
    validation_share: float,
    test_share: float,
    seed: int,
    seen: Collection[str] = (),
    learnt: Collection[str] = (),
) -> dict[str, list[str]]:
    """Nobody `seen` by an earlier run is tested on, and nobody `learnt` from validated on."""
    names = _shuffled(sorted(patients), seed)
    tested = max(1, round(test_share * len(names))) if test_share else 0
    validated = max(1, round(validation_share * len(names)))
    if tested + validated >= len(names):
        raise InputError(
            f"{len(names)} patients are too few to split into training, validation and test. "
            "Adapt a trained detector to them with --init_from."
        )
    test = [name for name in names if name not in seen][:tested]
    validation = [name for name in names if name not in learnt and name not in test][:validated]
    train = set(names) - {*test, *validation}
    return {"train": sorted(train), "validation": sorted(validation), "test": sorted(test)}


def _shuffled(names: list[str], seed: int) -> list[str]:
    # NumPy promises that RandomState, unlike Generator, never changes its stream.
    return [names[index] for index in np.random.RandomState(seed).permutation(len(names))]
