"""What transformers' config.json and preprocessor_config.json say of a model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from swinkit._errors import UsageError
from swinkit._log import log
from swinkit._validation import from_fields, to_tuple, validate
from swinkit.models import Preprocessing, ResNetConfig
from swinkit.models.heads.upernet import UperNetConfig
from swinkit.weights.checkpoint import BACKBONE, Checkpoint, Unusable
from swinkit.weights.formats import base
from swinkit.weights.formats.base import require_setting
from swinkit.weights.formats.transformers.names import (
    INTERPOLATIONS,
    MODEL_TYPES,
    SWIN_FIELDS,
    UPERNET,
    VIT_FIELDS,
)
from swinkit.weights.presets import ADE20K
from swinkit.weights.sources import Folder, read_json
from swinkit.weights.state_dicts.settings import Settings
from swinkit.weights.state_dicts.source import Metadata, Source


def read_metadata(record: dict[str, Any], folder: Folder) -> Metadata | None:
    if "model_type" not in record:
        return None
    if record["model_type"] == "upernet":
        return _read_upernet(record, folder)
    metadata = _read_backbone(record)
    if any("Classification" in name for name in record.get("architectures") or ()):
        count, labels = _read_classes(record)
        metadata = replace(metadata, fields=metadata.fields | {"num_classes": count}, labels=labels)
    if path := folder("preprocessor_config.json"):
        metadata = replace(metadata, preprocessing=_read_processor(read_json(path), record["model_type"]))
    return replace(metadata, multi_label=record.get("problem_type") == "multi_label_classification")


def read_whole(source: Source, read_backbone: Callable[[Source], Checkpoint]) -> Checkpoint | None:
    """A UperNet, if its config says so or with `keep_head`."""
    metadata = source.metadata
    prefix = next((key.partition("decode_head.")[0] for key in source.tensors if "decode_head." in key), None)
    if not metadata.head_fields and (prefix is None or metadata.fields or not source.overrides.keep_head):
        return None
    tensors = {key.removeprefix(prefix or ""): tensor for key, tensor in source.tensors.items()}
    of_backbone = {key: tensors.pop(key) for key in list(tensors) if key.startswith(BACKBONE)}
    if not metadata.preprocessing:
        assumed = [f"a short side of {ADE20K.resize} (size)", *source.describe_normalisation(ADE20K)]
        log.warning(f"{source.name}: assumed {', '.join(assumed)}.")
        metadata = replace(metadata, preprocessing=ADE20K)
    try:
        backbone = _with_dense_size(read_backbone(replace(source, tensors=of_backbone, metadata=metadata)))
        fields = UPERNET.infer_fields(tensors, Settings(), backbone.config.backbone) | metadata.head_fields
        config = from_fields(UperNetConfig, fields | {"backbone": backbone.config, "resize_twice": False})
    except UsageError as error:
        raise Unusable(f"its config does not fit. {error}") from None
    state = UPERNET.read(tensors, config)
    if not metadata.head_fields:
        log.warning(f"{source.name}: assumed pools of {config.pool_sizes} and no align_corners, as in the Swin paper.")
    head = Checkpoint(config, state, backbone.preprocessing, metadata.labels, metadata.label_ids)
    return head.with_backbone(backbone)


def _with_dense_size(backbone: Checkpoint) -> Checkpoint:
    """The backbone at the size of the training crop. Absolute positions keep theirs, and are resized at each call."""
    config = backbone.config.backbone
    if not config.is_hierarchical or config != config.headless():
        raise Unusable("its backbone is not a Swin that hands every stage's normalised map to the head.")
    if "pos_embed" in backbone.state:
        return backbone
    return replace(backbone, config=replace(config, image_size=backbone.preprocessing.size))


def _read_backbone(record: dict[str, Any]) -> Metadata:
    kind = record["model_type"]
    if kind not in MODEL_TYPES:
        known = f"{', '.join(MODEL_TYPES)} and upernet"
        raise Unusable(f"it is a {kind!r:.60} model. Of transformers' models, swinkit reads {known}.")
    if kind == "resnet":
        return _read_resnet(record)
    require_setting(record, "hidden_act", "gelu")
    require_setting(record, "use_swiglu_ffn", None)  # only DINOv2's largest model has it
    names = SWIN_FIELDS if kind.startswith("swin") else VIT_FIELDS
    fields = {ours: record[theirs] for ours, theirs in names.items() if theirs in record}
    fields["image_size"] = to_tuple("image_size", record.get("image_size", 224), 2)
    if not kind.startswith("swin"):
        return Metadata({"heads": 12} | fields)
    require_setting(record, "layer_norm_eps", 1e-5)  # in transformers it reaches only some of the norms
    fields |= {"position": "both" if record.get("use_absolute_embeddings") else "relative", "patch_norm": True}
    if kind == "swin":
        return Metadata(fields)
    fields["pretrained_window"] = base.read_pretrained_windows(record)
    return Metadata(fields, window=to_tuple("window_size", record.get("window_size", 7), 1))


def _read_resnet(record: dict[str, Any]) -> Metadata:
    require_setting(record, "hidden_act", "relu")
    require_setting(record, "layer_type", "bottleneck")
    for name in ("downsample_in_first_stage", "downsample_in_bottleneck"):
        require_setting(record, name, None)
    return Metadata({"depths": record.get("depths", ResNetConfig.depths)})


def _read_upernet(record: dict[str, Any], folder: Folder) -> Metadata:
    fields = {}
    if (backbone := record.get("backbone_config")) is not None:  # otherwise it is named, and its tensors describe it
        if (kind := backbone.get("model_type")) != "swin":
            raise Unusable(
                f"its backbone is a {kind!r:.60} model. Of transformers' UperNets, swinkit reads those on swin."
            )
        fields = _read_backbone(backbone).fields
    count, labels = _read_classes(record)
    head = {"num_classes": count, "width": record.get("hidden_size", 512)}
    head["pool_sizes"] = record.get("pool_scales", UperNetConfig.pool_sizes)
    metadata = Metadata(fields | {"keep_shift": True}, head, labels=labels and tuple(map(str.strip, labels)))
    if not (path := folder("preprocessor_config.json")):
        return metadata

    processor = {"size": 512, "image_mean": ADE20K.mean, "image_std": ADE20K.std}  # Segformer's defaults
    processor |= {key: value for key, value in read_json(path).items() if value is not None}
    found = _read_processor(processor, "segformer")
    # It squashes an image to its size. We scale the short side to that and keep the shape, as mmseg evaluates.
    resize = (found.resize or min(found.size)) if processor.get("do_resize", True) else None
    if processor.get("do_reduce_labels") or processor.get("reduce_labels"):  # its masks count classes from 1
        metadata = replace(metadata, label_ids=base.counted_from_one(min(count, 10**7)))
    return replace(metadata, preprocessing=replace(found, resize=resize))


def _read_classes(record: dict[str, Any]) -> tuple[int, tuple[str, ...] | None]:
    """Their number, and their names in the order of the head's rows, unless those are placeholders."""
    id2label = {int(index): str(name) for index, name in (record.get("id2label") or {}).items()}
    rows, ids = range(len(id2label)), sorted(id2label)
    if all(name == f"LABEL_{index}" for index, name in id2label.items()):
        return len(rows) or record.get("num_labels", 2), None
    if len(rows) == 21841:  # Swin's 22K ids are Google's, whose last two classes have the rows of its two empty ones
        moved = (index for index in ids if index not in rows)
        ids = [row if row in id2label else next(moved) for row in rows]
    elif ids != list(rows):
        log.warning(f"The ids in its id2label are not 0 to {rows[-1]}. Took the names in the order of their ids.")
    return len(rows), tuple(id2label[index] for index in ids)


def _read_processor(record: dict[str, Any], model_type: str) -> Preprocessing:
    """The defaults are those of ViT's image processor, which Swin shares, and of DeiT's."""
    kind = record.get("image_processor_type") or record.get("feature_extractor_type") or model_type
    is_deit = kind.lower().startswith("deit")
    size = record.get("size") or (256 if is_deit else 224)
    short = size.get("shortest_edge") if isinstance(size, dict) else None
    resized = crop = _height_and_width(short or size)
    if kind.startswith("ConvNext"):  # it crops by a fraction, and squashes from 384 px
        short = int(crop[0] / (record.get("crop_pct") or 0.875)) if crop[0] < 384 else None
    elif record.get("do_center_crop", is_deit):
        crop = _height_and_width(record.get("crop_size") or 224)
    if not short and crop != resized:
        short = min(resized)
        log.warning(f"Its image processor squashes to {resized} before the crop; swinkit keeps the aspect ratio.")

    fields = {"size": crop, "resize": short}
    fields["interpolation"] = dict(enumerate(INTERPOLATIONS))[record.get("resample", 3 if is_deit else 2)]
    # Our mean and std are for values from 0 to 1, whatever the processor's own scale.
    scale = 255 * (record.get("rescale_factor", 1 / 255) if record.get("do_rescale", True) is not False else 1)
    for name, neutral in (("mean", 0), ("std", 1)):
        value = record.get(f"image_{name}", 0.5) if record.get("do_normalize", True) else neutral
        numbers = validate(f"image_{name}", value if isinstance(value, list | tuple) else [value], tuple[float, ...])
        fields[name] = [number / scale for number in numbers]
    return from_fields(Preprocessing, fields)


def _height_and_width(size: Any) -> tuple[int, ...]:
    return to_tuple("size", (size["height"], size["width"]) if isinstance(size, dict) else size, 2)
