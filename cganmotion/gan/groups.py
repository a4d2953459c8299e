"""Section 3's partition of the training data, and the priors of Eq. 4."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

GROUPS = 8


@dataclass(frozen=True)
class Member:
    index: int
    groups: list[int]  # Its own, and any that were too small for a GAN of their own.
    size: int

    @property
    def name(self) -> str:
        return f"member{self.index}"


def group_name(group: int) -> str:
    """The direction of the mean displacement, such as LAS for left, anterior and superior."""
    return "LR"[group >> 2] + "PA"[group >> 1 & 1] + "IS"[group & 1]


def mirrored_groups(groups: Sequence[int]) -> list[int]:
    """The groups whose left-right mirror images fall in these."""
    return [group ^ 4 for group in groups]


def partition(labels: np.ndarray, smallest: int) -> list[Member]:
    """A member for each group of at least `smallest` fields.

    A smaller group joins the member with the most signs in common, so its motion is still learnt.
    """
    sizes = np.bincount(labels, minlength=GROUPS)
    owners = [group for group in range(GROUPS) if sizes[group] >= smallest] or [int(sizes.argmax())]
    owned: dict[int, list[int]] = {owner: [] for owner in owners}
    for group in map(int, np.flatnonzero(sizes)):
        owned[min(owners, key=lambda one: ((one ^ group).bit_count(), -sizes[one]))].append(group)
    return [Member(owner, groups, int(sizes[groups].sum())) for owner, groups in owned.items()]


def priors(members: list[Member]) -> np.ndarray:
    """P(m): each member's share of the training data."""
    sizes = np.array([member.size for member in members])
    return sizes / sizes.sum()


def describe(members: list[Member], labels: np.ndarray) -> str:
    owner = {group: member for member in members for group in member.groups}
    lines = []
    for group, size in enumerate(np.bincount(labels, minlength=GROUPS)):
        if group not in owner:
            fate = "empty, so it has no member"
        elif owner[group].index != group:
            fate = f"too small, so it joins {owner[group].name}"
        else:
            fate = f"{owner[group].name}, prior {owner[group].size / len(labels):.3f}"
        lines.append(f"Group {group} ({group_name(group)}): {size:6,} fields; {fate}")
    return "\n".join(lines)
