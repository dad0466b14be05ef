"""Whether equally strong readings give the same labels, as when class folders come with a table of them."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from swinkit._errors import SwinkitError
from swinkit._log import muted
from swinkit.data.layouts.evidence import Evidence
from swinkit.data.samples import class_key
from swinkit.data.survey import Survey

_SLIPS = 0.01  # the share of images on which two copies of the same labels may differ


class _Contents(NamedTuple):
    images: dict[str, tuple[str, Any]]  # each one's split and labels, by its path
    has_groups: bool
    has_splits: bool


def best_of_agreeing(survey: Survey, rivals: Sequence[Evidence]) -> int | None:
    """The index of the reading to use, or None if they differ: the first, unless another adds groups or splits."""
    if len({each.task for each in rivals}) > 1 or rivals[0].task == "segment":  # masks are too costly to compare
        return None
    contents = {index: read for index, each in enumerate(rivals) if (read := _contents(survey, each))}
    if not contents:
        return 0  # reading it reports why
    largest = max(contents.values(), key=lambda each: len(each.images))
    if not all(_agree(each, largest) for each in contents.values()):
        return None
    complete = [index for index, each in contents.items() if len(each.images) >= 0.9 * len(largest.images)]
    return max(complete, key=lambda index: (contents[index].has_groups, contents[index].has_splits))


def _contents(survey: Survey, evidence: Evidence) -> _Contents | None:
    try:
        with muted():
            data = evidence.read(survey, [evidence])
    except SwinkitError:
        return None
    keys, images = list(map(class_key, data.classes)), {}
    for split, samples in data.splits.items():
        for index, labels in enumerate(samples.labels.tolist()):
            classes = frozenset(keys[label] for label in labels if label >= 0)
            target = classes if samples.values is None else samples.values[index].tobytes()
            images[os.path.abspath(os.path.join(samples.root, samples.name(index)))] = split, target  # noqa: PTH100, PTH118
    has_groups = any(len(np.unique(samples.groups)) < len(samples) for samples in data.splits.values())
    return _Contents(images, has_groups, len(data.splits) > 1)


def _agree(one: _Contents, other: _Contents) -> bool:
    """The labels of the images that both have must be equal, or the same classes under other names, as 0 for cat."""
    shared = [(one.images[path], other.images[path]) for path in one.images.keys() & other.images.keys()]
    if not shared or len(shared) < len(one.images) / 2:
        return False
    if one.has_splits and other.has_splits and any(ours[0] != theirs[0] for ours, theirs in shared):
        return False
    pairs = [(ours[1], theirs[1]) for ours, theirs in shared]
    if sum(ours != theirs for ours, theirs in pairs) <= _SLIPS * len(pairs):
        return True
    ours, theirs = map(set, zip(*pairs, strict=True))
    return ours.isdisjoint(theirs) and len(ours) == len(theirs) == len(set(pairs)) < len(pairs)
