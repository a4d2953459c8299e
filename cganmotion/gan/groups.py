"""Section 3's partition of the training data, and the mixture of Eq. 4."""

from collections.abc import Callable, Iterator

import numpy as np

from cganmotion.model import chunk_sizes
from cganmotion.runs import Member

GROUPS = 8
_BATCH = 64


def group_name(group: int) -> str:
    """The direction of the mean displacement, such as LAS for left, anterior and superior."""
    return "LR"[group >> 2] + "PA"[group >> 1 & 1] + "IS"[group & 1]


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


def mixture_chunks(
    generate: Callable[[int, np.ndarray], np.ndarray],
    priors: np.ndarray,
    noise_size: int,
    field_size: int,
    count: int,
    seed: int,
) -> Iterator[np.ndarray]:
    """Eq. 4: each sample comes from member m with probability P(m), by `generate(m, noise)`."""
    member_rng, noise_rng = np.random.default_rng(seed).spawn(2)
    for size in chunk_sizes(count):
        chosen = member_rng.choice(len(priors), size, p=priors)
        noise = noise_rng.standard_normal((size, noise_size), np.float32)
        fields = np.empty((size, *[field_size] * 3, 3), np.float32)
        for member in range(len(priors)):
            drawn = np.flatnonzero(chosen == member)
            for start in range(0, len(drawn), _BATCH):
                rows = drawn[start : start + _BATCH]
                fields[rows] = generate(member, noise[rows])
        yield fields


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
