"""`swinkit.load`: finds a model by its name or path, reads it, and applies the overrides."""

import os
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from swinkit._errors import SwinkitError, UsageError
from swinkit._files import expand_home
from swinkit._log import log
from swinkit.models import Network
from swinkit.models.image_record import ImageRecord
from swinkit.weights import adapt, downloads, formats, hub, imagenet, saved, sources
from swinkit.weights.checkpoint import Checkpoint, UnsupportedHead, Unusable, unwrap
from swinkit.weights.overrides import Overrides
from swinkit.weights.presets import PRESETS, is_preset, suggest_preset
from swinkit.weights.state_dicts.source import Metadata, Source

Location = str | os.PathLike[str]


def load(source: Location, **overrides: Any) -> Network:
    """A model with trained weights, in eval mode on the CPU.

    `source` is a preset, a Hugging Face id (`org/name` or `org/name@revision`), a folder (a saved model, a run,
    transformers' or timm's) or one checkpoint file in the layout of the authors, timm, torchvision, transformers or
    OpenMMLab. No code in it is run.

    These overrides adapt the weights, and say what they did. None changes nothing.
        num_classes: an untrained head of another size; 0 for none; 1000 cuts a 22K head to ImageNet-1K.
            In a segmenter or a detector, only the layers that score classes are new, and 0 leaves the backbone.
        new_head: True for an untrained head even of the same size.
        keep_head: False for only the backbone of an OpenMMLab file. True opens such a file even if swinkit lacks
            one of its steps before or after the model, and opens the state dict of a UperNet from transformers.
        in_channels: the first layer's filters, summed or repeated.
        size: the input's side or (height, width); absolute positions are resized to it.
        window: one number, or one a stage; V1's bias tables are resized to it.
        keep_shift, dropout, drop_path: the config fields of those names.

    These tell what a bare file cannot: `heads`, `pretrained_window`, `mean`, `std`, and `window` for a V2 file that
    does not record its own.
    """
    return read(source, overrides).to_model()


def read(source: Location, given: dict[str, Any]) -> Checkpoint:
    overrides = Overrides.of(given)
    if not isinstance(source, str | os.PathLike) or source == "":
        raise UsageError(f"A model is loaded from a preset, a Hugging Face id or a path, not {source!r:.60}.")
    try:
        checkpoint = _read_preset(str(source), overrides) if is_preset(source) else _read_named(source, overrides)
    except Unusable as error:
        raise SwinkitError(f"Cannot load {source}: {error}") from error.__cause__
    except OSError as error:
        raise SwinkitError(f"Cannot load {source}: {error.strerror or error}.") from error
    return adapt.apply(checkpoint, overrides)


def provenance(source: Any) -> tuple[ImageRecord | None, Path | None]:
    """The `image_record` and the `source` that a model has, or will have once loaded. No tensor is read."""
    if not isinstance(source, str):
        model = unwrap(source)
        return model.image_record, model.source
    path, location = Path(expand_home(source)), None
    if is_preset(source):
        return None, None
    if os.path.exists(path):  # noqa: PTH110 (Path.exists can raise)
        location = (_model_folder(path, quiet=True) if path.is_dir() else path).resolve()
        folder = sources.local_folder(location if location.is_dir() else path.parent)
    elif repository := hub.parse_name(source):
        folder = hub.folder(repository)
    else:
        return None, None
    with suppress(Unusable, OSError):  # `load` reports it, if it needs that file
        if config := folder("config.json"):
            return saved.parse(sources.read_json(config)).image_record, location
    return None, location


def _read_preset(name: str, overrides: Overrides) -> Checkpoint:
    preset = PRESETS[name]
    if Path(name).exists():
        log.warning(f"{name} means the preset. For the file or folder of that name, write ./{name}.")
    if preset.source is None:
        start = f"which starts its backbone from {preset.starts_from}, " if preset.starts_from else ""
        trained = f" For one trained on COCO, load {name}_coco." if is_preset(f"{name}_coco") else ""
        raise UsageError(
            f"{name} has no published weights. Train it with `swinkit train DATA --model {name} --out RUN`, "
            f"{start}or get it untrained from swinkit.create.{trained}"
        )
    if preset.is_file:
        return _read_published(downloads.fetch(preset.source), overrides, name)
    folder = hub.folder(hub.Repository(preset.source), preset=True)
    if preset.head:  # the names of its classes come with it
        return replace(_read_folder(folder, overrides, name), preprocessing=preset.preprocessing)
    tensors = sources.read_weights(folder)
    if tensors is None:
        raise Unusable(f"Hugging Face has no weights at {preset.source}.")
    metadata = Metadata(asdict(preset.backbone), preprocessing=preset.preprocessing, labels=imagenet.names())
    return formats.read(Source(name, tensors, metadata, overrides))


def _read_published(path: Path, overrides: Overrides, name: str) -> Checkpoint:
    tensors, meta = sources.read_checkpoint(path)
    try:
        checkpoint = formats.read(Source(name, tensors, Metadata(), overrides, meta))
    except UnsupportedHead:  # a fork's config may spell a setting in its own way, but the published ones are known
        checkpoint = formats.read(Source(name, tensors, Metadata(), overrides, meta | {"cfg": None, "config": None}))
    return replace(checkpoint, source=path)


def _read_named(source: Location, overrides: Overrides) -> Checkpoint:
    name, path = os.fspath(source), Path(expand_home(source))
    if path.suffix.lower() == ".onnx" and not path.is_dir():
        raise UsageError(
            f"{name} is an exported model, which only predict, embed and eval run. "
            "Give the model that it was exported from."
        )
    if path.exists():
        path = _model_folder(path) if path.is_dir() else path
        return replace(_read_local(path, overrides, name), source=path.resolve())
    if isinstance(source, str) and (repository := hub.parse_name(name)):
        folder = hub.folder(repository)
        checkpoint, config = _read_folder(folder, overrides, name), folder("config.json")
        return replace(checkpoint, source=config and config.parent)
    if path.name != name or path.suffix in sources.SUFFIXES:
        raise UsageError(f"There is no file or folder {name}.")
    raise UsageError(
        f"{name} is not a preset, a file or a folder.{suggest_preset(name)} `swinkit info` lists the presets."
    )


def _read_local(path: Path, overrides: Overrides, name: str) -> Checkpoint:
    if path.is_dir():
        return _read_folder(sources.local_folder(path), overrides, name)
    if path.name not in (*sources.WEIGHT_FILES, "config.json"):
        return _read_file(path, overrides, name)
    # A file with one of these names is described by the files beside it.
    folder = sources.local_folder(path.parent)
    other_weights = set(sources.WEIGHT_FILES) - {path.name} if path.name != "config.json" else set()
    return _read_folder(lambda file: None if file in other_weights else folder(file), overrides, name)


def _read_file(path: Path, overrides: Overrides, name: str) -> Checkpoint:
    """A config.json beside the file may be for other weights, so it is used only if the tensors fit it."""
    (tensors, meta), folder = sources.read_checkpoint(path), sources.local_folder(path.parent)
    if config := folder("config.json"):
        try:
            if saved.is_ours(record := sources.read_json(config)):
                return saved.with_tensors(saved.parse(record), tensors)
            return formats.read(Source(name, tensors, formats.read_metadata(record, folder), overrides, meta))
        except (Unusable, UsageError) as error:
            log.warning(f"{name} is read without the config.json beside it, which does not fit: {error}")
    return formats.read(Source(name, tensors, Metadata(), overrides, meta))


def _model_folder(path: Path, quiet: bool = False) -> Path:
    """A run folder stands for its best weights."""
    if not any(map(sources.local_folder(path), sources.WEIGHT_FILES)):
        for name in ("best", "last"):
            if (path / name).is_dir():
                if name == "last" and not quiet:
                    log.warning(f"{path} has no best/, so its last/ is used.")
                return path / name
    return path


def _read_folder(folder: sources.Folder, overrides: Overrides, name: str) -> Checkpoint:
    path = folder("config.json")
    record = sources.read_json(path) if path else None
    if record is not None and saved.is_ours(record):
        return saved.read(record, folder)
    metadata = Metadata() if record is None else formats.read_metadata(record, folder)
    source = Source(name, sources.require_weights(folder, name), metadata, overrides)
    try:
        return formats.read(source)
    except UsageError as error:
        if not metadata.fields:
            raise
        raise Unusable(f"its config does not fit. {error}") from None
