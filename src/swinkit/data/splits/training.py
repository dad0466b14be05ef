"""The splits that a run trains, validates and tests on."""

from dataclasses import dataclass, replace

import numpy as np

from swinkit._errors import SwinkitError, UsageError, quote_some
from swinkit._log import log
from swinkit._numbers import round_to_two_digits
from swinkit.data.samples import LabelledData
from swinkit.data.splits.contents import content_keys, with_keys_of_copies
from swinkit.data.splits.division import LEFT_OUT, NAMES, TEST, TRAIN, VAL, Division
from swinkit.data.splits.groups import linked_groups, whole_groups
from swinkit.data.splits.holdout import deal_folds, hold_out
from swinkit.data.splits.seen import Memory, Seen

_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class HoldOut:
    """How to draw a validation split."""

    val_fraction: float | None = None
    seed: int = 0
    folds: int | None = None
    fold: int | None = None  # counted from 0 or from 1, since fold K is fold 0

    def __post_init__(self) -> None:
        if self.val_fraction is not None and not 0 < self.val_fraction < 1:
            raise UsageError(f"val_fraction must be above 0 and below 1, not {self.val_fraction}.")
        if (self.folds is None) != (self.fold is None):
            raise UsageError("--folds K and --fold I go together: a run holds out fold I of K.")
        if self.folds and self.val_fraction:
            raise UsageError("val_fraction does nothing with --folds, which sets the part that is held out.")
        if self.folds and self.fold and self.fold > self.folds:
            raise UsageError(f"fold is {self.fold}, but there are {self.folds} folds.")


def default_val_fraction(data: LabelledData) -> float:
    """A fifth, capped at 2,500 images or 25 per class. That many give accuracy to about one percentage point."""
    images = len(data.splits.get("train") or data.splits.get("all") or ())
    return min(round_to_two_digits(max(2_500, 25 * len(data.classes)) / max(images, 1)), 0.2)


def divide(data: LabelledData, how: HoldOut, memory: Memory) -> Division:
    """No two splits share an image or a group, and none is scored on what the starting model has seen.

    A missing val split is drawn from train, and never from test. If nothing can be held out, there is none.
    """
    division = Division.as_given(data)
    _check_trainable(data, division)
    samples = with_keys_of_copies(division.samples)
    division.samples = samples = replace(samples, contents=content_keys(samples)) if memory.record else samples
    groups = linked_groups(samples, data.multi_label)
    trained, validated = (whole_groups(groups, mask) for mask in _recall(division, memory))
    if how.folds:
        division.sides[division.sides == VAL] = TRAIN

    _leave_out(division, VAL, trained, "the starting model was trained on them")
    _leave_out(division, TEST, trained | validated, "the starting model was trained or validated on them")
    for earlier, later in (VAL, TEST), (TRAIN, TEST), (TRAIN, VAL):
        _separate(division, groups, earlier, later)
    if VAL not in division.sides:
        _draw_val(data, division, groups, Seen(trained, validated & ~trained), how)
    _warn_of_absent_classes(data, division)
    return division


def _check_trainable(data: LabelledData, division: Division) -> None:
    if TRAIN not in division.given:
        raise SwinkitError(f"{data.path} has no train split, only {' and '.join(data.splits)}.")
    if not data.multi_label and division.samples.values is None:
        first, *others = np.unique(division.samples.labels[division.given == TRAIN, 0])
        if not others:
            raise SwinkitError(
                f"{data.path} has one class to train on, {data.classes[first]!r}, and needs two or more."
            )


def _recall(division: Division, memory: Memory) -> Seen:
    """Without a record, only the train split is looked up, since the held-out files were drawn from it."""
    covered = np.full(len(division.given), True) if memory.record else division.given == TRAIN
    seen = np.zeros((2, len(covered)), bool)
    seen[:, covered] = memory.recall(division.samples.select(covered))
    return Seen(*seen)


def _separate(division: Division, groups: np.ndarray, earlier: int, later: int) -> None:
    """Drop shared groups from the earlier split, or from the later if the earlier would lose nearly everything."""
    first, second = division.sides == earlier, division.sides == later
    shared = whole_groups(groups, first) & whole_groups(groups, second)
    if (shared & first).sum() > _NEARLY_ALL * first.sum():
        earlier, later = later, earlier
    _leave_out(division, earlier, shared, f"the {NAMES[later]} split has their copies or their groups")


def _leave_out(division: Division, side: int, which: np.ndarray, reason: str) -> None:
    members = division.sides == side
    if not (leaving := members & which).any():
        return
    division.sides[leaving] = LEFT_OUT
    example = division.samples.name(int(leaving.argmax()))
    if side in division.sides:
        counts = f"{leaving.sum():,} of the {members.sum():,} {NAMES[side]} images"
        log.warning(f"Left out {counts}, such as {example}: {reason}.")
    else:
        log.warning(f"The {NAMES[side]} split gives no score. All its {members.sum():,} images are left out: {reason}.")


def _draw_val(data: LabelledData, division: Division, groups: np.ndarray, seen: Seen, how: HoldOut) -> None:
    pool = np.flatnonzero(division.sides == TRAIN)
    samples, groups, seen = division.samples.select(pool), groups[pool], Seen(*(mask[pool] for mask in seen))
    if how.folds:
        held = _hold_out_fold(data, samples.labels, groups, how) & ~seen.trained
    else:
        fraction = how.val_fraction or default_val_fraction(data)
        held = _hold_out_new(samples.labels, groups, seen, fraction, how.seed)
        if not held.any() and not hold_out(samples.labels, samples.groups, fraction, how.seed).any():
            raise SwinkitError(f"{data.path} has too few images or groups to hold any out. Add some, or a val split.")
    division.sides[pool[held]] = VAL
    if not held.any():
        cause = "the starting model was trained on them" if seen.trained.any() else "they are copies of each other"
        log.warning(f"The run gets no validation score. None of its images can be held out, since {cause}.")
    elif seen.trained.any():
        log.info(
            f"The starting model was trained on {seen.trained.sum():,} of the images, so none of those is held out."
        )


def _hold_out_fold(data: LabelledData, labels: np.ndarray, groups: np.ndarray, how: HoldOut) -> np.ndarray:
    assert how.folds and how.fold is not None
    if (count := len(np.unique(groups))) < how.folds:
        raise UsageError(f"folds is {how.folds:,}, but {data.path} has only {count:,} distinct images or groups.")
    return deal_folds(labels, groups, how.folds, how.seed) == how.fold % how.folds


def _hold_out_new(labels: np.ndarray, groups: np.ndarray, seen: Seen, fraction: float, seed: int) -> np.ndarray:
    """Images that the starting model has seen keep their split, unless nearly all were its validation images."""
    keeps_val = seen.validated.sum() <= _NEARLY_ALL * (seen.validated | seen.trained).sum()
    held = seen.validated & keeps_val
    if (new := ~seen.trained & ~held).any():
        held[new] = hold_out(labels[new], groups[new], fraction, seed)
    return held


def _warn_of_absent_classes(data: LabelledData, division: Division) -> None:
    for side in TRAIN, VAL:
        samples = division.samples.select(division.sides == side)
        absent = [data.classes[index] for index in np.flatnonzero(samples.counts(len(data.classes)) == 0)]
        if absent and samples and samples.values is None:
            log.warning(f"The {NAMES[side]} split has no image of {quote_some(absent)}.")
