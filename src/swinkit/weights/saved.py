"""Our own format: a folder of model.safetensors and config.json. Every later release must read what this writes."""

from dataclasses import asdict, fields
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from swinkit._errors import SwinkitError, UsageError
from swinkit._files import atomic_path
from swinkit.data.files import at_home
from swinkit.models import Config, DenseConfig, Preprocessing, SwinConfig, ViTConfig
from swinkit.models.detection.config import DetectorConfig
from swinkit.models.network import Task
from swinkit.models.upernet import UperNetConfig
from swinkit.models.validation import from_fields, validate
from swinkit.weights import sources
from swinkit.weights.checkpoint import Checkpoint, State, Unusable, check_tensors, listing, meta_model

T = TypeVar("T")

FORMAT_VERSION = 1
_TYPES: dict[Task, dict[str, type[Config]]] = {
    "classify": {"swin": SwinConfig, "vit": ViTConfig},
    "segment": {"upernet": UperNetConfig},
    "detect": {"detector": DetectorConfig},
}
_NAMES = {kind: (task, name) for task, kinds in _TYPES.items() for name, kind in kinds.items()}
# A field that is added to a config or to Preprocessing goes here, with the value that older files mean by its absence.
_ADDED_LATER: dict[type, dict[str, Any]] = {
    SwinConfig: {"init": "fixed", "patch_pool": False},
    ViTConfig: {"init": "fixed"},
    DetectorConfig: {
        "max_detections": 100,
        "vote_iou": None,
        "mask_cells": 14,
        "refined_masks": False,
        "mask_weight": 1.0,
    },
}


def save(model: nn.Module, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
    """Write a folder that holds all that `load` and `predict` need: weights, architecture, labels and preprocessing."""
    try:
        checkpoint = Checkpoint.from_model(model)
    except Unusable as error:
        raise SwinkitError(f"Cannot save the model to {folder}: {error}") from None
    write(checkpoint, Path(at_home(folder)), overwrite)


def write(checkpoint: Checkpoint, folder: Path, overwrite: bool) -> None:
    write_folder(folder, checkpoint.state, {"config.json": record_of(checkpoint)}, overwrite)


def record_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What config.json holds."""
    return {
        "format_version": FORMAT_VERSION,
        "task": task_of(checkpoint.config),
        "architecture": describe(checkpoint.config),
        "preprocessing": asdict(from_fields(Preprocessing, vars(checkpoint.preprocessing))),
        "multi_label": checkpoint.multi_label,
        "labels": checkpoint.labels,
        "label_ids": checkpoint.label_ids,
    }


def write_folder(folder: Path, state: State, records: dict[str, dict[str, Any]], overwrite: bool) -> None:
    if folder.is_file() or (folder.suffix.lower() in sources.SUFFIXES and not folder.is_dir()):
        raise UsageError(f"This model is written as a folder, but {folder} names a file. Give a folder's name.")
    with atomic_path(folder.resolve(), overwrite) as draft:
        draft.mkdir()
        sources.write_safetensors(draft / "model.safetensors", state)
        for name, record in records.items():
            sources.write_json(draft / name, record)


def task_of(config: Config) -> Task:
    return _NAMES[type(config)][0]


def describe(config: Config) -> dict[str, Any]:
    record = {"type": _NAMES[type(config)][1], **asdict(config)}
    return record | {"backbone": describe(config.backbone)} if isinstance(config, DenseConfig) else record


def read(record: dict[str, Any], folder: sources.Folder) -> Checkpoint:
    checkpoint, path = parse(record), folder("model.safetensors")
    if path is None:
        raise Unusable("model.safetensors is missing.")
    checkpoint.state.update(sources.read_tensors(path))
    check_tensors(checkpoint.state, meta_model(checkpoint.config).state_dict())
    return checkpoint


def parse(record: dict[str, Any]) -> Checkpoint:
    """The inverse of `record_of`: a checkpoint with no tensors."""
    try:
        version = validate("format_version", record["format_version"], int)
        if version != FORMAT_VERSION:
            raise Unusable(
                f"it has format version {version}, and this swinkit reads {FORMAT_VERSION}. Upgrade swinkit."
            )
        task = validate("task", record["task"], str)
        if task not in _TYPES:
            raise Unusable(f"its task is {task!r:.60}, which this swinkit does not know. Upgrade swinkit.")
        config = _config(record, "architecture", task)
        preprocessing = _complete(Preprocessing, validate("preprocessing", record["preprocessing"], dict))
        labels, label_ids = (validate(key, record[key], tuple[str, ...] | None) for key in ("labels", "label_ids"))
        multi_label = validate("multi_label", record["multi_label"], bool)
        return Checkpoint(config, {}, preprocessing, labels, label_ids, multi_label)
    except KeyError as error:
        raise Unusable(f"config.json lacks {error}.") from None
    except UsageError as error:
        raise Unusable(f"config.json is not valid. {error}") from None


def _config(parent: dict[str, Any], key: str, task: Task) -> Config:
    record = validate(key, parent[key], dict)
    name = validate("type", record.pop("type"), str)
    kind = _TYPES[task].get(name)
    if kind is None:
        raise Unusable(f"its {key} is {name!r:.60}, and this swinkit knows {listing(_TYPES[task])}. Upgrade swinkit.")
    if issubclass(kind, DenseConfig):
        record["backbone"] = _config(record, "backbone", "classify")
    return _complete(kind, record)


def _complete(kind: type[T], record: dict[str, Any]) -> T:
    """No field takes its default, which may be wrong for these weights without any tensor showing it."""
    record = _ADDED_LATER.get(kind, {}) | record
    if absent := [field.name for field in fields(kind) if field.name not in record]:  # type: ignore[arg-type]
        raise Unusable(f"config.json lacks {listing(absent)}.")
    return from_fields(kind, record)
