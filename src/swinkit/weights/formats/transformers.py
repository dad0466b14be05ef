"""transformers' Swin, Swin V2, ViT, DeiT and UperNet: a folder with config.json and preprocessor_config.json."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from swinkit._log import log
from swinkit._validation import from_fields, to_tuple, validate
from swinkit.models import Preprocessing, SwinConfig, ViTConfig
from swinkit.models.backbones.transformer import TransformerConfig
from swinkit.models.heads.upernet import UperNetConfig
from swinkit.weights.checkpoint import BACKBONE, Checkpoint, State, Unusable
from swinkit.weights.formats import base
from swinkit.weights.formats.base import Converted, Format, refuse, require_fields, require_multiple, require_setting
from swinkit.weights.presets import ADE20K
from swinkit.weights.sources import Folder, read_json
from swinkit.weights.state_dicts.layout import Layout
from swinkit.weights.state_dicts.source import Metadata, Renamed
from swinkit.weights.state_dicts.swin import SwinLayout, merging_rules
from swinkit.weights.state_dicts.upernet import UperNetLayout
from swinkit.weights.state_dicts.vit import ViTLayout

_MODEL_TYPES = ("swin", "swinv2", "vit", "deit")
# transformers' name for each of our config fields.
_SWIN_FIELDS = {"width": "embed_dim", "depths": "depths", "heads": "num_heads", "qkv_bias": "qkv_bias"}
_VIT_FIELDS = {
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "qkv_bias": "qkv_bias",
    "norm_eps": "layer_norm_eps",
}
_INTERPOLATIONS = ["nearest", "lanczos", "bilinear", "bicubic"]  # in the order of Pillow's numbers
_UPERNET = UperNetLayout.spelled(norm="batch_norm", classifier="classifier")

# Tensor names.


def _split_qkv(state: State) -> State:
    state = dict(state)
    for attn in base.attention_names(state):
        for kind in ("weight", "bias"):
            if f"{attn}.qkv.{kind}" in state:
                thirds = state.pop(f"{attn}.qkv.{kind}").chunk(3)
                state |= {f"{attn}.{part}.{kind}": third for part, third in zip("qkv", thirds, strict=True)}
        if f"{attn}.q_bias" in state:  # Swin V2 has no key bias
            state |= {f"{attn}.{part}.bias": state.pop(f"{attn}.{part}_bias") for part in "qv"}
    return state


def _join_qkv(state: State) -> State:
    state = dict(state)
    for attn in base.attention_names(state):
        if f"{attn}.logit_scale" in state and f"{attn}.q.bias" in state:
            state |= {f"{attn}.{part}_bias": state.pop(f"{attn}.{part}.bias") for part in "qv"}
        for kind in ("weight", "bias"):
            if f"{attn}.q.{kind}" in state:
                state[f"{attn}.qkv.{kind}"] = torch.cat([state.pop(f"{attn}.{part}.{kind}") for part in "qkv"])
    return state


class _ViTLayout(ViTLayout):
    def infer_config(self, renamed: Renamed) -> ViTConfig:
        """DeiTForImageClassification has both tokens but one head. Twice that head and zero have the same mean."""
        config, state = super().infer_config(renamed), renamed.state
        if config.distilled and renamed.original_keys.get("head.weight", "").split(".")[-2:-1] == ["classifier"]:
            for key in [key for key in state if key.startswith("head.")]:
                state |= {key: 2 * state[key], key.replace("head", "head_dist"): torch.zeros_like(state[key])}
            name = renamed.source.name
            log.warning(f"{name} has no distillation head. Added one of zeros and doubled the other, to equal effect.")
        return config


def _layout(model_type: str, has_head: bool) -> Layout:
    """A model with a head keeps the rest under its type's name. Second spellings are those of version 5's modules."""
    is_swin, root = model_type.startswith("swin"), f"{model_type}." if has_head else ""
    attention = "attention.self" if is_swin else "attention.attention"
    rules = {
        "patch_embed.proj": f"{root}embeddings.patch_embeddings.projection",
        "patch_embed.norm": f"{root}embeddings.norm",
        "cls_token": f"{root}embeddings.cls_token",
        "dist_token": f"{root}embeddings.distillation_token",
        "pos_embed": f"{root}embeddings.position_embeddings",
        "norm": f"{root}layernorm|{model_type}.layernorm",  # a saved SwinBackbone has the type's name only here
        "head": "cls_classifier|classifier" if model_type == "deit" else "classifier",
        "head_dist": "distillation_classifier",
        "output_norms.{s}": "hidden_states_norms.stage{after}",
        **merging_rules(f"{root}encoder.layers.{{before}}.downsample"),
    }
    block_rules = {
        "norm1": "layernorm_before",
        "attn.q": f"{attention}.query|attention.q_proj",
        "attn.k": f"{attention}.key|attention.k_proj",
        "attn.v": f"{attention}.value|attention.v_proj",
        "attn.proj": "attention.output.dense|attention.o_proj",
        "attn.relative_position_bias_table": f"{attention}.relative_position_bias_table"
        "|attention.relative_position_bias.relative_position_bias_table",
        "attn.relative_position_index": f"{attention}.relative_position_index",
        "attn.relative_coords_table": f"{attention}.relative_coords_table",
        "attn.logit_scale": f"{attention}.logit_scale",
        "attn.cpb_mlp.0": f"{attention}.continuous_position_bias_mlp.0",
        "attn.cpb_mlp.2": f"{attention}.continuous_position_bias_mlp.2",
        "norm2": "layernorm_after",
        "mlp.fc1": "intermediate.dense|mlp.fc1",
        "mlp.fc2": "output.dense|mlp.fc2",
    }
    return (SwinLayout if is_swin else _ViTLayout)(
        library="transformers",
        stem=f"{root}embeddings",
        rules=rules,
        block=f"{root}encoder.layers.{{s}}.blocks.{{b}}"
        if is_swin
        else f"{root}encoder.layer.{{b}}|{root}layers.{{b}}",
        block_rules=block_rules,
        implied_fields={"patch_norm": True} if is_swin else {"norm_eps": 1e-12, "antialias": False},
        to_ours=_join_qkv,
        to_theirs=_split_qkv,
    )


# Reading.


def _read_metadata(record: dict[str, Any], folder: Folder) -> Metadata | None:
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


def _read_backbone(record: dict[str, Any]) -> Metadata:
    kind = record["model_type"]
    if kind not in _MODEL_TYPES:
        known = f"{', '.join(_MODEL_TYPES)} and upernet"
        raise Unusable(f"it is a {kind!r:.60} model. Of transformers' models, swinkit reads {known}.")
    require_setting(record, "hidden_act", "gelu")
    names = _SWIN_FIELDS if kind.startswith("swin") else _VIT_FIELDS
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
        metadata = replace(metadata, label_ids=tuple(str(index + 1) for index in range(min(count, 10**7))))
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
    fields["interpolation"] = dict(enumerate(_INTERPOLATIONS))[record.get("resample", 3 if is_deit else 2)]
    # Our mean and std are for values from 0 to 1, whatever the processor's own scale.
    scale = 255 * (record.get("rescale_factor", 1 / 255) if record.get("do_rescale", True) is not False else 1)
    for name, neutral in (("mean", 0), ("std", 1)):
        value = record.get(f"image_{name}", 0.5) if record.get("do_normalize", True) else neutral
        numbers = validate(f"image_{name}", value if isinstance(value, list | tuple) else [value], tuple[float, ...])
        fields[name] = [number / scale for number in numbers]
    return from_fields(Preprocessing, fields)


def _height_and_width(size: Any) -> tuple[int, ...]:
    return to_tuple("size", (size["height"], size["width"]) if isinstance(size, dict) else size, 2)


# Writing.


def _write_vit(checkpoint: Checkpoint, config: ViTConfig) -> Converted:
    require_fields(config, position="absolute")
    require_multiple(config, config.patch_size)
    record = _backbone_record(config, "deit" if config.distilled else "vit", _VIT_FIELDS)
    record["intermediate_size"] = int(config.width * config.mlp_ratio)
    return _write_classifier(checkpoint, "DeiT" if config.distilled else "ViT", record)


def _write_swin(checkpoint: Checkpoint, config: SwinConfig) -> Converted:
    require_fields(config, keep_shift=False, output_norms=())
    record, maps = (
        _swin_record(config) | {"window_size": base.single_window(config)},
        config.map_sizes(config.image_size),
    )
    if any(min(sides) <= window < max(sides) for sides, window in zip(maps, config.window, strict=True)):
        refuse(f"shifts both axes or neither, and windows {config.window} cover one side of {maps}")
    if config.version == 2:
        require_multiple(config, config.feature_strides[-1])  # it rounds down where it sizes its windows
        record["pretrained_window_sizes"] = config.pretrained_window or (0,) * len(config.depths)
    return _write_classifier(checkpoint, "Swinv2" if config.version == 2 else "Swin", record)


def _write_classifier(checkpoint: Checkpoint, family: str, record: dict[str, Any]) -> Converted:
    has_head = checkpoint.config.num_classes > 0
    head = "ForImageClassificationWithTeacher" if family == "DeiT" else "ForImageClassification"
    name = family + (head if has_head else "Model")
    record = record | {"architectures": [name]} | (_label_record(checkpoint) if has_head else {})
    if checkpoint.multi_label:
        record["problem_type"] = "multi_label_classification"
    records = {"config.json": record, "preprocessor_config.json": _processor_record(checkpoint.preprocessing)}
    arguments = {} if has_head else {"add_pooling_layer": family.startswith("Swin")}
    return Converted(_layout(family.lower(), has_head).write(checkpoint), f"transformers.{name}", arguments, records)


def _write_upernet(checkpoint: Checkpoint, config: UperNetConfig) -> Converted:
    require_fields(config, norm="batch")
    state, backbone_record = _write_swin_backbone(checkpoint.backbone())
    channels = config.backbone.feature_channels
    auxiliary = config.auxiliary_width > 0 and len(channels) > 2  # theirs always reads the third map
    for key, tensor in checkpoint.state.items():
        if key.startswith("head.") or (auxiliary and key.startswith("auxiliary_head.")):
            state[_UPERNET.their_key(key)] = tensor.float() if tensor.is_floating_point() else tensor
    name = "UperNetForSemanticSegmentation"
    record: dict[str, Any] = {"model_type": "upernet", "architectures": [name], "backbone_config": backbone_record}
    record |= {"hidden_size": config.width, "pool_scales": config.pool_sizes, "use_auxiliary_head": auxiliary}
    if auxiliary:
        record |= {"auxiliary_channels": config.auxiliary_width, "auxiliary_in_channels": channels[2]}

    # Segformer's processor can only squash: to the shape of the training crop, at the scale of `resize`.
    crop, short = checkpoint.preprocessing.size, checkpoint.preprocessing.resize
    height, width = (round(side * ((short or min(crop)) / min(crop))) for side in crop)
    processor = _processor_record(replace(checkpoint.preprocessing, size=(height, width), resize=None))
    processor |= {"image_processor_type": "SegformerImageProcessor", "do_resize": short is not None}
    records = {"config.json": record | _label_record(checkpoint), "preprocessor_config.json": processor}
    return Converted(state, f"transformers.{name}", {}, records)


def _write_swin_backbone(backbone: Checkpoint) -> tuple[State, dict[str, Any]]:
    """The tensors and config of a SwinBackbone, which always keeps the shift."""
    config = backbone.config
    if not isinstance(config, SwinConfig) or config.version != 1:
        refuse("has no backbone like this one. Only a UperNet on Swin V1 can be written")
    stages, window = range(len(config.depths)), config.window[0]
    require_fields(config, output_norms=tuple(stages))
    record = _swin_record(config) | {"window_size": window, "out_features": [f"stage{s + 1}" for s in stages]}
    if not config.keep_shift:
        if min(last := config.map_sizes(config.image_size)[-1]) <= window:
            refuse(f"shifts even a map of {last}, and this model does not. Give a larger size, or keep_shift")
        side = config.crop_multiple
        log.warning(f"On an image with a side of {side} or less, transformers will shift where this model does not.")
    last_norm = f"output_norms.{stages[-1]}"
    state = {last_norm + key[4:] if key.startswith("norm.") else key: t for key, t in backbone.state.items()}
    written = _layout("swin", has_head=False).write(replace(backbone, state=state))
    return {BACKBONE + key: tensor for key, tensor in written.items()}, record


def _swin_record(config: SwinConfig) -> dict[str, Any]:
    require_fields(config, position=["relative", "both"], patch_norm=True, patch_pool=False, norm_eps=1e-5, shift=True)
    if config.version == 1 and len(set(config.window)) > 1:
        refuse(f"has bias tables of one size, and the windows are {config.window}")
    if config.position == "both":  # it rounds down where it sizes them
        require_multiple(config, config.patch_size)
    record = _backbone_record(config, "swinv2" if config.version == 2 else "swin", _SWIN_FIELDS)
    return record | {"mlp_ratio": config.mlp_ratio, "use_absolute_embeddings": config.position == "both"}


def _backbone_record(config: TransformerConfig, model_type: str, names: dict[str, str]) -> dict[str, Any]:
    height, width = config.image_size
    return {
        "model_type": model_type,
        "image_size": height if height == width else (height, width),
        "patch_size": config.patch_size,
        "num_channels": config.in_channels,
        "hidden_act": "gelu",
        **{theirs: getattr(config, ours) for ours, theirs in names.items()},
    }


def _label_record(checkpoint: Checkpoint) -> dict[str, Any]:
    labels = checkpoint.labels or tuple(f"LABEL_{index}" for index in range(checkpoint.config.num_classes))
    return {"id2label": dict(enumerate(labels)), "label2id": {label: index for index, label in enumerate(labels)}}


def _processor_record(preprocessing: Preprocessing) -> dict[str, Any]:
    """ViT's processor squashes; BiT's resizes the short side and crops."""
    size = dict(zip(("height", "width"), preprocessing.size, strict=True))
    record: dict[str, Any] = {"image_processor_type": "ViTImageProcessor", "size": size}
    if preprocessing.resize:
        record = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": preprocessing.resize}}
        record |= {"do_center_crop": True, "crop_size": size, "do_convert_rgb": len(preprocessing.mean) == 3}
    resample = _INTERPOLATIONS.index(preprocessing.interpolation)
    return record | {"resample": resample, "image_mean": preprocessing.mean, "image_std": preprocessing.std}


def _folder_call(converted: Converted, folder: Path) -> str:
    return base.call(f"{converted.constructor}.from_pretrained", str(folder), **converted.arguments)


FORMAT = Format(
    layouts=[*(_layout(kind, True) for kind in _MODEL_TYPES), _layout("swin", False), _layout("vit", False)],
    head_layouts=[_UPERNET],
    read_metadata=_read_metadata,
    writers={"swin": _write_swin, "vit": _write_vit, "upernet": _write_upernet},
    writes_files=False,
    folder_call=_folder_call,
    stores_multi_label=True,
)
