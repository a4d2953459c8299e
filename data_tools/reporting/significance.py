"""The paired t-test that reports use."""

from collections.abc import Sequence

import numpy as np
from scipy import stats


def paired_test(first: Sequence[float], second: Sequence[float]) -> dict[str, float | None]:
    differences = np.subtract(first, second)
    p = float(stats.ttest_rel(first, second).pvalue) if np.ptp(differences) else None
    return {"mean_difference": float(differences.mean()), "p": p}


def format_test(test: dict[str, float | None]) -> str:
    p = "" if test["p"] is None else f" (p = {test['p']:.2g})"
    return f"{test['mean_difference']:+.2f}{p}"
