"""Carrying what one detector has learnt over to another, whose classes or heads may differ."""

import logging
import re
from dataclasses import replace

import torch
from torch import Tensor

from swinkit.data.datasets import some_of
from swinkit.models.detection.detector import Detector
from swinkit.tasks.matching import known_rows

log = logging.getLogger("swinkit")


def carry_heads(old: Detector, new: Detector) -> bool:
    """Copy what fits of all that follows the backbone. The result says whether that includes the head."""
    before, state = old.state_dict(), new.state_dict()  # its tensors are the model's own
    kept = {key: before[key] for key in state if key.startswith("pyramid.")}
    same_layers = (old.config.width, old.config.norm) == (new.config.width, new.config.norm)
    if same_layers:
        kept |= _neck(before, old.neck.skipped - new.neck.skipped)
    if same_head := same_layers and old.config.head == new.config.head:
        kept |= {key: tensor for key, tensor in before.items() if key.startswith("head.")}
        kept |= _class_layers(old, new)
    else:
        log.warning("The model's own head is of another kind or width, so this one starts fresh.")
    new.load_state_dict({key: kept.get(key, tensor) for key, tensor in state.items()})
    return same_head


def _neck(state: dict[str, Tensor], shift: int) -> dict[str, Tensor]:
    """Its levels are numbered from the finest, and a model with masks may have a finer one than a model without."""
    return {
        re.sub(r"(?<=_blocks\.)\d+", lambda level: str(int(level[0]) + shift), key): tensor
        for key, tensor in state.items()
        if key.startswith("neck.")
    }


def _class_layers(old: Detector, new: Detector) -> dict[str, Tensor]:
    """The layers with rows for each class, and after those perhaps the background's: old rows where names match."""
    assert new.labels
    rows = known_rows(new.labels, old.labels)
    if unknown := [name for name, row in zip(new.labels, rows, strict=True) if row is None]:
        log.info(f"The model has no class called {some_of(unknown)}, so it learns those from the start.")
    with torch.device("meta"):
        wider = Detector(replace(new.config, num_classes=len(rows) + 1)).state_dict()
    before, layers = old.state_dict(), {}
    for key, fresh in new.state_dict().items():
        if key in before and (each := len(wider[key]) - len(fresh)):
            theirs, ours = before[key].split(each), fresh.split(each)
            parts = [ours[index] if row is None else theirs[row] for index, row in enumerate(rows)]
            layers[key] = torch.cat([*parts, *theirs[old.config.num_classes :]])
    return layers
