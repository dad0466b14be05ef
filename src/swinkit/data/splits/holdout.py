"""Drawing a validation split, in whole groups and with each class's share, whatever the order of the samples."""

import heapq

import numpy as np


def hold_out(labels: np.ndarray, groups: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A boolean mask of about `fraction` of each class.

    Classes are handled from the rarest up. Each holds out undecided groups, in a random order, until it has its
    share. A class gets at least one group in each split if it can; a class with one group trains on it.
    """
    group_of, classes = _groups_of_classes(labels, groups, seed)
    held, decided = np.zeros((2, len(group_of)), bool)
    for members, counts in classes:
        free, held_count = ~decided[members], counts[held[members]].sum()
        take = int((counts[free].cumsum() - counts[free] / 2 <= fraction * counts.sum() - held_count).sum())
        if not held_count:
            take = max(take, 1)
        if held[members[~free]].all():
            take = min(take, max(int(free.sum()) - 1, 0))
        held[members[free][:take]] = True
        decided[members] = True
    return held[group_of]


def deal_folds(labels: np.ndarray, groups: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """Each sample's fold, from 0. With at least as many groups as folds, none is empty.

    Classes are handled from the rarest up. Each deals its undecided groups, the largest first, to the fold that has
    least of it, or on a tie the fewest images.
    """
    group_of, classes = _groups_of_classes(labels, groups, seed)
    sizes, fold_of, totals = np.bincount(group_of).tolist(), np.full(len(group_of), -1), [0] * folds
    for members, counts in classes:
        free = fold_of[members] < 0
        shares = np.bincount(fold_of[members[~free]], counts[~free], folds).tolist()
        queue = sorted(zip(shares, totals, range(folds), strict=True))
        for group, count in np.c_[members[free], counts[free]][np.argsort(-counts[free], kind="stable")].tolist():
            share, _, fold = queue[0]
            fold_of[group] = fold
            totals[fold] += sizes[group]
            heapq.heapreplace(queue, (share + count, totals[fold], fold))
    return fold_of[group_of]


def _groups_of_classes(
    labels: np.ndarray, groups: np.ndarray, seed: int
) -> tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
    """Each sample's group, numbered at random; and each class's groups with its images in them, the rarest first."""
    distinct, group_of = np.unique(groups, return_inverse=True)
    group_of = np.random.default_rng(seed % 2**64).permutation(len(distinct))[group_of]
    labelled = labels >= 0
    labelled[:, 0] = True  # images with no label are a class of their own here
    classes = labels[labelled].astype(np.int64) + 1
    pairs, sizes = np.unique(classes * len(distinct) + group_of[labelled.nonzero()[0]], return_counts=True)
    starts = np.flatnonzero(np.diff(pairs // len(distinct))) + 1
    members = zip(np.split(pairs % len(distinct), starts), np.split(sizes, starts), strict=True)
    return group_of, sorted(members, key=lambda member: len(member[0]))
