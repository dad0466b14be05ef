"""Starts a detector from a trained one, whose classes or head may differ."""

import re

import torch
from torch import Tensor

from swinkit._errors import quote_some
from swinkit._log import log
from swinkit.models.heads.detection.detector import Detector
from swinkit.weights.transfer_classes import match_names, transfer_rows


def reuse_heads(old: Detector, new: Detector) -> bool:
    """Copy the pyramid, the neck and the head, as far as they fit. Return whether the head did."""
    before, state = old.state_dict(), new.state_dict()
    kept = {key: before[key] for key in state if key.startswith("pyramid.")}
    same_layers = (old.config.width, old.config.norm) == (new.config.width, new.config.norm)
    if same_layers:
        kept |= _renumber_neck(before, old.neck.skipped - new.neck.skipped)
    if same_head := same_layers and old.config.head == new.config.head:
        kept |= {key: tensor for key, tensor in before.items() if key.startswith("head.")}
        matches = match_names(new.labels or (), old.labels)
        if unknown := [name for name, match in zip(new.labels or (), matches, strict=True) if match is None]:
            log.info(f"The model has no class called {quote_some(unknown)}, so it learns those from the start.")
        kept |= transfer_rows(before, state, new.config, matches)
        kept |= {key: _with_fresh_rows(kept[key], state[key]) for key in state if key in kept}
    else:
        log.warning("The model's own head is of another kind or width, so this one starts fresh.")
    new.load_state_dict({key: kept.get(key, tensor) for key, tensor in state.items()})
    return same_head


def _with_fresh_rows(old: Tensor, fresh: Tensor) -> Tensor:
    """A head with a row for each proposal gets more of them for crowded images."""
    return old if old.shape == fresh.shape else torch.cat((old, fresh[len(old) :]))


def _renumber_neck(state: dict[str, Tensor], shift: int) -> dict[str, Tensor]:
    """Its levels are numbered from the finest, and a model with masks may have a finer one than a model without."""
    return {
        re.sub(r"(?<=_blocks\.)\d+", lambda level: str(int(level[0]) + shift), key): tensor
        for key, tensor in state.items()
        if key.startswith("neck.")
    }
