"""Our own format: a folder of model.safetensors and config.json. Every later release must read what this writes."""

import os
from dataclasses import asdict, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from swinkit._errors import UsageError
from swinkit._files import atomic_path, expand_home, refuse_existing, write_errors
from swinkit._validation import Positive, from_fields, validate
from swinkit.models import BackboneConfig, Config, DenseConfig, Preprocessing
from swinkit.models.backbones import BACKBONES
from swinkit.models.heads import HEADS, config_class, heads_for
from swinkit.models.image_record import ImageRecord
from swinkit.models.network import Palette, meta_model
from swinkit.models.scale import TrainingScale
from swinkit.weights import sources
from swinkit.weights.checkpoint import Checkpoint, State, Unusable, check_tensors, listing, prefix_errors

_TASKS = (BackboneConfig.task, "regress", *dict.fromkeys(head.task for head in HEADS.values()))

T = TypeVar("T")

FORMAT_VERSION = 3
_WEIGHTS = "model.safetensors"
# Version 1 wrote these for every detector, though ATSS uses none of them.
_RCNN_FIELDS_OF_VERSION_1 = {
    *("anchor_iou", "proposals", "jittered_boxes", "box_samples", "positive_fraction", "box_fcs", "fc_width"),
    *("class_boxes", "box_loss", "mask_stride", "mask_cells", "mask_convs", "mask_heads", "mask_samples"),
    *("refined_masks", "mask_weight"),
}
# The fields that version 1 lacks, with the values under which images are read as it read them.
_PREPROCESSING_OF_VERSION_1 = dict.fromkeys(("bands", "value_type", "other_ranges", "scale")) | {"raw_integers": True}
# The fields that version 2 lacks in each head, with the values that it computed with.
_ANCHORS_OF_VERSION_2 = {
    "min_score": 0.05,
    "pad_multiple": 1,
    "anchor_offset": 0.5,
    "level_candidates": None,
    "clamp_shrinking": False,
    "box_norm_groups": None,
}
_RCNN_OF_VERSION_2 = _ANCHORS_OF_VERSION_2 | {
    "anchor_ratios": (0.5, 1.0, 2.0),
    "proposal_nms_iou": 0.7,
    "roi_samples": 2,
    "box_norm": "group",
    "nms_iou": 0.5,
    "keep_empty_boxes": False,
    "delta_stds": [(1 / scale, 1 / scale, 2 / scale, 2 / scale) for scale in (10, 20, 30)],
}
_HEADS_OF_VERSION_2: dict[str, dict[str, Any]] = {
    "upernet": {"resize_twice": False},
    "rcnn": _RCNN_OF_VERSION_2,
    "cascade": _RCNN_OF_VERSION_2,
    "atss": _ANCHORS_OF_VERSION_2 | {"delta_stds": (0.1, 0.1, 0.2, 0.2), "nms_iou": 0.6, "sqrt_scores": True},
}


def save(model: nn.Module, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
    """Write a folder that holds all that `load` and `predict` need: weights, architecture, labels and preprocessing."""
    with prefix_errors(f"Cannot save the model to {folder}"):
        checkpoint = Checkpoint.from_model(model)
    write(checkpoint, Path(expand_home(folder)), overwrite)


def write(checkpoint: Checkpoint, folder: Path, overwrite: bool) -> None:
    write_folder(folder, checkpoint.state, {"config.json": record_of(checkpoint)}, overwrite)


def record_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What config.json holds."""
    return {
        "format_version": FORMAT_VERSION,
        "task": checkpoint.task,
        "architecture": describe(checkpoint.config),
        "preprocessing": asdict(from_fields(Preprocessing, vars(checkpoint.preprocessing))),
        "multi_label": checkpoint.multi_label,
        "labels": checkpoint.labels,
        "label_ids": checkpoint.label_ids,
        "palette": checkpoint.palette,
        **({"image_record": checkpoint.image_record.to_json()} if checkpoint.image_record else {}),
    }


def write_folder(folder: Path, state: State, records: dict[str, dict[str, Any]], overwrite: bool) -> None:
    if folder.is_file() or (folder.suffix.lower() in sources.SUFFIXES and not folder.is_dir()):
        raise UsageError(f"This model is written as a folder, but {folder} names a file. Give a folder's name.")
    texts = {name: sources.json_bytes(record) for name, record in records.items()}
    folder = Path(os.path.realpath(folder))  # unlike resolve, this does not raise on a link that loops
    refuse_existing(folder, overwrite)
    with write_errors(folder):
        _finish_pending(folder)
        # Two files cannot be replaced in one step, so they first go in together, as a folder that `load` reads first.
        old = sources.local_folder(folder)
        is_changed = any((path := old(name)) is None or path.read_bytes() != text for name, text in texts.items())
        is_staged = is_changed and any(map(old, sources.WEIGHT_FILES))
        with atomic_path(folder / sources.PENDING if is_staged else folder, overwrite) as draft:
            draft.mkdir()
            sources.write_safetensors(draft / _WEIGHTS, state)
            for name, text in texts.items():
                (draft / name).write_bytes(text)
        _finish_pending(folder)


def _finish_pending(folder: Path) -> None:
    """The old weights go first and the new ones last, so that no other program finds them beside the wrong config."""
    pending = folder / sources.PENDING
    if not pending.is_dir():
        return
    if (pending / _WEIGHTS).exists():
        (folder / _WEIGHTS).unlink(missing_ok=True)
    for file in sorted(pending.iterdir(), key=lambda file: file.name == _WEIGHTS):
        file.replace(folder / file.name)
    pending.rmdir()


def describe(config: Config) -> dict[str, Any]:
    """The `architecture` in config.json."""
    record = {"type": config.kind, **asdict(config)}
    return record | {"backbone": describe(config.backbone)} if isinstance(config, DenseConfig) else record


def is_ours(record: dict[str, Any]) -> bool:
    return "format_version" in record or isinstance(record.get("architecture"), dict)


def read(record: dict[str, Any], folder: sources.Folder) -> Checkpoint:
    described, path = parse(record), folder(_WEIGHTS)
    if path is None:
        raise Unusable(f"{_WEIGHTS} is missing.")
    return with_tensors(described, sources.read_tensors(path))


def with_tensors(described: Checkpoint, tensors: State) -> Checkpoint:
    check_tensors(tensors, meta_model(described.config).state_dict())
    return replace(described, state=tensors)


def parse(record: dict[str, Any]) -> Checkpoint:
    """The inverse of `record_of`: a checkpoint with no tensors."""
    try:
        record = _migrate(record)
        task = validate("task", record["task"], str)
        if task not in _TASKS:
            raise Unusable(f"its task is {task!r:.60}, which this swinkit does not know. Upgrade swinkit.")
        config = _parse_config("architecture", record["architecture"], task)
        preprocessing = _parse_preprocessing(record["preprocessing"])
        labels, label_ids = (validate(key, record[key], tuple[str, ...] | None) for key in ("labels", "label_ids"))
        multi_label = validate("multi_label", record["multi_label"], bool)
        image_record = ImageRecord.from_json(record["image_record"]) if "image_record" in record else None
        checkpoint = Checkpoint(config, {}, preprocessing, labels, label_ids, multi_label)
        palette = validate("palette", record["palette"], Palette | None)
        return replace(checkpoint, image_record=image_record, regresses=task == "regress", palette=palette)
    except KeyError as error:
        raise Unusable(f"config.json lacks {error}.") from None
    except UsageError as error:
        raise Unusable(f"config.json is not valid. {error}") from None


def _migrate(record: dict[str, Any]) -> dict[str, Any]:
    """A record of any earlier version, as the present one. Each new version adds a step here."""
    version = validate("format_version", record["format_version"], Positive)
    if version > FORMAT_VERSION:
        raise Unusable(f"it has format version {version}, and this swinkit reads {FORMAT_VERSION}. Upgrade swinkit.")
    architecture = validate("architecture", record["architecture"], dict)
    if version < 2 and architecture.get("head") == "atss":
        architecture = {name: value for name, value in architecture.items() if name not in _RCNN_FIELDS_OF_VERSION_1}
    preprocessing = validate("preprocessing", record["preprocessing"], dict)
    if version < 2:
        preprocessing = preprocessing | _PREPROCESSING_OF_VERSION_1
    if version < 3:
        architecture = architecture | _HEADS_OF_VERSION_2.get(str(architecture.get("head", architecture["type"])), {})
        record, preprocessing = record | {"palette": None}, preprocessing | {"max_side": None}
    return record | {"architecture": architecture, "preprocessing": preprocessing}


def _parse_preprocessing(record: dict[str, Any]) -> Preprocessing:
    if (scale := validate("scale", record["scale"], dict | None)) is not None:
        record = record | {"scale": _from_all_fields(TrainingScale, scale)}
    return _from_all_fields(Preprocessing, record)


def _parse_config(key: str, value: Any, task: str) -> Config:
    record = dict(validate(key, value, dict))
    kind = validate("type", record.pop("type"), str)
    heads = heads_for(task)
    known = sorted({config_class(task, head).kind for head in heads}) or [*BACKBONES]
    if kind not in known:
        raise Unusable(f"its {key} is {kind!r:.60}, and this swinkit knows {listing(known)}. Upgrade swinkit.")
    if not heads:
        return _from_all_fields(BACKBONES[kind], record)
    record["backbone"] = _parse_config("backbone", record["backbone"], BackboneConfig.task)
    return _from_all_fields(config_class(task, kind if kind in heads else record["head"]), record)


def _from_all_fields(kind: type[T], record: dict[str, Any]) -> T:
    """A missing field is an error: its default could be wrong for these weights, and no tensor would show it."""
    if absent := [field.name for field in fields(kind) if field.name not in record]:  # type: ignore[arg-type]
        raise Unusable(f"config.json lacks {listing(absent)}.")
    return from_fields(kind, record)
