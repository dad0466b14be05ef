"""The images that `eval` scores a model on."""

import numpy as np

from swinkit._errors import SwinkitError, UsageError
from swinkit._log import log
from swinkit.data.samples import LabelledData, Samples
from swinkit.data.splits.contents import content_keys
from swinkit.data.splits.division import NAMES, TEST, TRAIN, VAL, Division
from swinkit.data.splits.groups import linked_groups, whole_groups
from swinkit.data.splits.seen import Memory, Seen
from swinkit.models import Network


def choose_split(data: LabelledData, split: str | None, model: Network) -> tuple[str, Samples]:
    """A split's name and its images. Those that the model was trained on count only if train or all is asked for."""
    division, memory = Division.as_given(data), Memory.of(model.image_record, model.source)
    name = split or next((name for name in ("val", "test") if name in data.splits), None)
    if "test" in data.splits and name == "val":
        log.info(f"The test split, of {len(data.splits['test']):,} images, is not scored. For that, add --split test.")
    if name in ("val", "test") and name in data.splits:
        chosen = _unseen_part(data, division, memory, NAMES.index(name))
    elif name == "all" or (name == "train" and "val" in data.splits):
        chosen = np.full(len(division.given), True) if name == "all" else division.given == TRAIN
    else:
        name, chosen = _part_of_unsplit(data, division, memory, name)
    if not chosen.any():
        raise UsageError(f"{data.path} has no {name} split. Choose from: {', '.join({**data.splits, 'all': None})}.")
    return name, division.samples.select(chosen)


def _unseen_part(data: LabelledData, division: Division, memory: Memory, side: int) -> np.ndarray:
    """One of the data's own splits, without what the model has seen."""
    members = division.given == side
    if not memory.record:
        return members
    seen = _recall(data, division, memory, members)
    if side == TEST:
        return _without(members, seen.trained | seen.validated, "test", "trained or validated")
    if (members & seen.trained).any():
        held = _drawn_from_both(data, division, memory)
        if held.sum() > (members & ~seen.trained).sum():
            log.info("The model was trained on some of the val split, so what its run held out is scored.")
            return held
    return _without(members, seen.trained, "val", "trained")


def _drawn_from_both(data: LabelledData, division: Division, memory: Memory) -> np.ndarray:
    """The validation images of a run that drew its own: one fold, or a part of train if val is a copy of train."""
    seen = _recall(data, division, memory, division.given != TEST)
    in_train, in_val = (seen.validated & ~seen.trained & (division.given == side) for side in (TRAIN, VAL))
    keys = content_keys(division.samples.select(in_train))
    in_val[in_val] = ~np.isin(content_keys(division.samples.select(in_val)), keys)
    return in_train | in_val


def _part_of_unsplit(
    data: LabelledData, division: Division, memory: Memory, name: str | None
) -> tuple[str, np.ndarray]:
    """Data with no val split is divided as the model's run divided it, if it is that run's data."""
    members = division.given == TRAIN
    seen = _recall(data, division, memory, members)
    held = members & seen.validated & ~seen.trained & _is_the_runs_data(seen, members, memory)
    if name is None and not held.any():
        name = next(iter(data.splits))
        log.info("The data has no val or test split, and no part is known to be held out, so all of it is used.")
        return name, _without(members, seen.trained, "", "trained")
    parts = {"val": held, "train": members & ~held & (held.any() or "train" in data.splits)}
    return name or "val", parts.get(name or "val", np.zeros_like(members))


def _is_the_runs_data(seen: Seen, members: np.ndarray, memory: Memory) -> bool:
    """Other data may share a few images with it, and should not be scored on those alone."""
    if not memory.record:
        return True
    has_most_held_out = seen.validated[members].sum() > memory.record.validated_count / 2
    return bool(seen.trained.any() and (has_most_held_out or (seen.trained | seen.validated)[members].mean() > 0.5))


def _recall(data: LabelledData, division: Division, memory: Memory, wanted: np.ndarray) -> Seen:
    """What the model has seen of the `wanted` samples. One counts as trained on if any image of its group was."""
    seen = np.zeros((2, len(wanted)), bool)
    if not memory.record:
        seen[:, wanted] = memory.recall(division.samples.select(wanted))
        return Seen(*seen)
    groups = linked_groups(division.samples, data.multi_label)
    related = whole_groups(groups, wanted)
    seen[:, related] = memory.recall(division.samples.select(related))
    return Seen(whole_groups(groups, seen[0]), seen[1])


def _without(members: np.ndarray, seen: np.ndarray, split: str, verb: str) -> np.ndarray:
    images = f"{members.sum():,} {split} images".replace("  ", " ")
    if not (kept := members & ~seen).any():
        raise SwinkitError(
            f"The model was {verb} on all the {images}, or on others of their groups, so they give no score. "
            "--split all scores every image regardless."
        )
    if count := (members & seen).sum():
        log.warning(f"Left out {count:,} of the {images}: the model was {verb} on them, or on others of their groups.")
    return kept
