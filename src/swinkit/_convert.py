"""`swinkit.convert`."""

import logging
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from swinkit._errors import SwinkitError, UsageError, suggest
from swinkit._files import atomic_path, refuse_existing
from swinkit.data.files import at_home
from swinkit.models import SwinConfig
from swinkit.weights import adapt, loading, peers, saved, sources, upernet
from swinkit.weights.checkpoint import Checkpoint, Unusable

logger = logging.getLogger("swinkit")

Writers = dict[str, Callable[[Checkpoint], peers.Converted]]

_PEERS: Writers = {peer.__name__: peer for peer in (peers.official, peers.timm, peers.torchvision, peers.transformers)}
_WRITERS: dict[str, Writers] = {
    "classify": _PEERS,
    "segment": {"transformers": upernet.transformers},
    "detect": {},
}


def convert(
    model: nn.Module | str | PathLike[str],
    out: str | PathLike[str],
    *,
    to: str,
    overwrite: bool = False,
    **overrides: Any,
) -> Path:
    """Write a model, or whatever `load` takes, in another library's layout, and return the path.

    `to` is swinkit, official, timm, torchvision or transformers. swinkit and transformers get a folder, official and
    torchvision a file, and timm a file if `out` ends as one does (.pth, .safetensors) and otherwise a folder.
    A model that the library would compute differently is refused: of segmenters and detectors, all but a UperNet on
    Swin for transformers. `overrides` are those of `load`.
    """
    layouts, out = ["swinkit", *_PEERS], Path(at_home(out))
    to = str(to).lower()
    if to not in layouts:
        raise UsageError(f"`to` must be one of {', '.join(layouts)}, not {to!r}.{suggest(to, layouts)}")
    refuse_existing(out, overwrite)
    try:
        if isinstance(model, nn.Module):
            checkpoint = adapt.apply(Checkpoint.from_model(model), adapt.Overrides.of(overrides))
        else:
            checkpoint = loading.read(model, overrides)
        if to == "swinkit":
            saved.write(checkpoint, out, overwrite)
            logger.info(f"Wrote {out}.")
            return out
        converted = _for_peer(checkpoint, to)
    except Unusable as error:
        raise SwinkitError(f"Cannot convert the model to {to}: {error}") from None

    as_folder = to == "transformers" or (to == "timm" and out.suffix.lower() not in sources.SUFFIXES)
    if as_folder:
        saved.write_folder(out, converted.state, converted.records, overwrite)
    else:
        _write_file(out, converted, to == "official", overwrite)
    logger.info(f"Wrote {out}. Its model is {_call(converted, out, to, as_folder)}")
    _say_what_stays(checkpoint, converted, to, as_folder)
    return out


def _for_peer(checkpoint: Checkpoint, to: str) -> peers.Converted:
    task = saved.task_of(checkpoint.config)
    if to not in _WRITERS[task]:
        raise Unusable(
            f"it has no such model to {task} with. This one goes to {' or '.join(['swinkit', *_WRITERS[task]])}. "
            "To run it elsewhere, see `swinkit export`."
        )
    if isinstance(checkpoint.trunk, SwinConfig):
        peers.require(checkpoint.trunk, patch_pool=(False,))
    at_own_size = adapt.Overrides(size=checkpoint.preprocessing.size)  # the peers build a model for one size
    return _WRITERS[task][to](adapt.apply(checkpoint, at_own_size))


def _write_file(out: Path, converted: peers.Converted, wrapped: bool, overwrite: bool) -> None:
    if out.is_dir():
        raise UsageError(f"This layout is one file, but {out} is a folder. Give a name such as {out / 'model.pth'}.")
    with atomic_path(out, overwrite) as draft:
        if out.suffix.lower() == ".safetensors":
            sources.write_safetensors(draft, converted.state)
            return
        state = {key: tensor.contiguous().clone() for key, tensor in converted.state.items()}
        with draft.open("wb") as file:
            torch.save({"model": state} if wrapped else state, file)


def _call(converted: peers.Converted, out: Path, to: str, as_folder: bool) -> str:
    """The line of Python that builds the peer's model; from a folder, with the weights."""
    arguments = {name: f"{name}={value!r}" for name, value in converted.arguments.items()}
    if not as_folder:
        return f"{converted.constructor}({', '.join(arguments.values())})"
    if to == "transformers":
        return f"{converted.constructor}.from_pretrained({', '.join([repr(str(out)), *arguments.values()])})"
    norm = [arguments["norm_layer"]] if "norm_layer" in arguments else []
    return f"timm.create_model({', '.join([repr(f'local-dir:{out}'), 'pretrained=True', *norm])})"


def _say_what_stays(checkpoint: Checkpoint, converted: peers.Converted, to: str, as_folder: bool) -> None:
    preprocessing = checkpoint.preprocessing
    if "norm_layer" in converted.arguments:
        logger.warning(f"For the same logits, build it with norm_layer={converted.arguments['norm_layer']}.")
    if not as_folder:
        logger.info(f"The file holds no labels or preprocessing. The model's is {preprocessing}.")
    elif preprocessing.ranges:
        logger.warning(f"{to} has no place for the model's value ranges. Scale images by {preprocessing.ranges}.")
    if checkpoint.multi_label and to != "transformers":
        logger.warning(f"{to} does not record that the model is multi-label. Its scores are sigmoids.")
