"""Section 4 of Hu et al. 2017: the two errors, baselines, cross-validation and figures."""

from cganmotion.evaluation.scores import Score, score

__all__ = ["Score", "score"]
