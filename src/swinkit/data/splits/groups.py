"""Which images must stay on one side of a split: the data's own groups, identical files, and variants of one source."""

import os
import re

import numpy as np

from swinkit.data.samples import Samples, stable_hash
from swinkit.data.splits.contents import UNKNOWN, window_keys, with_keys_of_copies

# How tools name augmented copies: a marker in every such name, and a pattern that captures the source's name.
_VARIANT_NAMES = {
    b".rf.": re.compile(r"(.+?)\.rf\.[0-9A-Za-z]+\.\w+"),  # Roboflow
    b"_original_": re.compile(r".*?_original_(.+)_[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\.\w+"),  # Augmentor
}


def linked_groups(samples: Samples, multi_label: bool) -> np.ndarray:
    """`samples.groups`, joined wherever two hold variants of one source, or equal `contents`."""
    links = [_source_keys(samples, multi_label)]
    if samples.contents is not None:
        links.append(window_keys(samples, samples.contents))
    groups = samples.groups
    for keys in links:
        groups = _join(groups, keys)
    return groups


def independent_groups(samples: Samples, multi_label: bool) -> np.ndarray:
    """A group id for each sample, for confidence intervals. Identical files share one."""
    return linked_groups(with_keys_of_copies(samples), multi_label)


def whole_groups(groups: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """A mask of the chosen samples and all others in their groups."""
    return np.isin(groups, groups[chosen])


def _source_keys(samples: Samples, multi_label: bool) -> np.ndarray:
    """Where each image has one class, that is part of the key, since many class folders have a 1.jpg."""
    keys = np.zeros(len(samples), np.uint64)
    for pattern in (pattern for mark, pattern in _VARIANT_NAMES.items() if mark in samples.text):
        for index, path in enumerate(samples.paths()):
            if match := pattern.fullmatch(os.path.basename(path)):  # noqa: PTH119 (a million Paths would be slow)
                label = "" if multi_label else samples.labels[index, 0]
                keys[index] = stable_hash(os.fsencode(f"{label}/{match[1]}"))
    return keys


def _join(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Union-find. Groups that share a key get the least of their ids, so the order of the samples does not matter."""
    known = np.flatnonzero(keys != UNKNOWN)
    order = known[np.argsort(keys[known])]
    shares_a_key = keys[order[1:]] == keys[order[:-1]]
    if not shares_a_key.any():
        return groups
    ids, group_of = np.unique(groups, return_inverse=True)
    parents = list(range(len(ids)))

    def root(group: int) -> int:
        while parents[group] != group:
            parents[group] = parents[parents[group]]
            group = parents[group]
        return group

    for pair in np.c_[group_of[order[:-1]], group_of[order[1:]]][shares_a_key].tolist():
        low, high = sorted(map(root, pair))
        parents[high] = low
    return ids[list(map(root, range(len(ids))))][group_of]
