"""`swinkit.convert`."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from swinkit._errors import UsageError, suggest
from swinkit._files import atomic_path, expand_home, refuse_existing
from swinkit._log import log
from swinkit.weights import adapt, loading, saved, sources
from swinkit.weights.checkpoint import Checkpoint, Unusable, prefix_errors
from swinkit.weights.formats import FORMATS
from swinkit.weights.formats.base import Converted, call
from swinkit.weights.overrides import Overrides


def convert(
    model: nn.Module | str | PathLike[str],
    out: str | PathLike[str],
    *,
    to: str,
    overwrite: bool = False,
    **overrides: Any,
) -> Path:
    """Write a model, or whatever `load` takes, in another library's layout, and return the path.

    `to` is swinkit, official, timm, torchvision, transformers or openmmlab. swinkit and transformers get a folder,
    timm a file if `out` ends as one does (.pth, .safetensors) and otherwise a folder, and the others a file.
    A model that the library would compute differently is refused. `overrides` are those of `load`.
    """
    layouts, out = ["swinkit", *sorted(name for name in FORMATS if FORMATS[name].writers)], Path(expand_home(out))
    to = str(to).lower()
    if to not in layouts:
        raise UsageError(f"`to` must be one of {', '.join(layouts)}, not {to!r}.{suggest(to, layouts)}")
    refuse_existing(out, overwrite)
    with prefix_errors(f"Cannot convert the model to {to}"):
        if isinstance(model, nn.Module):
            checkpoint = adapt.apply(Checkpoint.from_model(model), Overrides.of(overrides))
        else:
            checkpoint = loading.read(model, overrides)
        if to == "swinkit":
            saved.write(checkpoint, out, overwrite)
            log.info(f"Wrote {out}.")
            return out
        converted = _convert(checkpoint, to)

    library = FORMATS[to]
    names_a_file = library.writes_files and out.suffix.lower() in sources.SUFFIXES
    folder_call = None if names_a_file else library.folder_call
    if folder_call:
        saved.write_folder(out, converted.state, converted.records, overwrite)
        log.info(f"Wrote {out}. Its model is {folder_call(converted, out)}")
    else:
        _write_file(out, converted, library.file_key, overwrite)
        arguments = converted.arguments | ({"weights": str(out)} if converted.meta else {})
        log.info(f"Wrote {out}. Its model is {call(converted.constructor, **arguments)}")
    _report_omissions(checkpoint, converted, to, has_config=bool(folder_call or converted.meta))
    return out


def _convert(checkpoint: Checkpoint, to: str) -> Converted:
    config = checkpoint.config
    kind = getattr(config, "head", config.kind)
    if kind not in FORMATS[to].writers:
        able = sorted(name for name in FORMATS if kind in FORMATS[name].writers)
        raise Unusable(
            f"it has no such model to {config.task} with. This one goes to {' or '.join(['swinkit', *able])}. "
            "To run it elsewhere, see `swinkit export`."
        )
    # The other libraries build a model for one size.
    checkpoint = adapt.apply(checkpoint, Overrides(size=checkpoint.preprocessing.size))
    return FORMATS[to].writers[kind](checkpoint, checkpoint.config)


def _write_file(out: Path, converted: Converted, wrapper_key: str | None, overwrite: bool) -> None:
    if out.is_dir():
        raise UsageError(f"This layout is one file, but {out} is a folder. Give a name such as {out / 'model.pth'}.")
    is_safetensors, meta = out.suffix.lower() == ".safetensors", {"meta": converted.meta} if converted.meta else {}
    if is_safetensors and meta:
        raise UsageError(f"This layout keeps its config in the file, so give a name such as {out.with_suffix('.pth')}.")
    with atomic_path(out, overwrite) as draft:
        if is_safetensors:
            sources.write_safetensors(draft, converted.state)
            return
        state = {key: tensor.contiguous().clone() for key, tensor in converted.state.items()}
        with draft.open("wb") as file:
            torch.save({wrapper_key: state, **meta} if wrapper_key else state, file)


def _report_omissions(checkpoint: Checkpoint, converted: Converted, to: str, has_config: bool) -> None:
    preprocessing = checkpoint.preprocessing
    if "norm_layer" in converted.arguments:
        log.warning(f"For the same logits, build it with norm_layer={converted.arguments['norm_layer']}.")
    if not has_config:
        log.info(f"The file holds no labels or preprocessing. The model's is {preprocessing}.")
    if has_config and preprocessing.bands:
        log.warning(f"{to} has no place for the model's bands. Give it bands {preprocessing.bands}, counted from 1.")
    if has_config and preprocessing.ranges:
        log.warning(f"{to} has no place for the model's value ranges. Scale images by {preprocessing.ranges}.")
    if checkpoint.regresses:
        log.warning(f"{to} does not record that the model is a regressor. Its logits are the values themselves.")
    if checkpoint.multi_label and not FORMATS[to].stores_multi_label:
        log.warning(f"{to} does not record that the model is multi-label. Its scores are sigmoids.")
