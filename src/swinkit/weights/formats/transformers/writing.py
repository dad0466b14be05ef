"""A model as the tensors and the JSON files of a transformers folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from swinkit.models import Dinov2Config, Preprocessing, ResNetConfig, SwinConfig, ViTConfig
from swinkit.models.backbones.transformer import TransformerConfig
from swinkit.models.heads.upernet import UperNetConfig
from swinkit.weights.checkpoint import BACKBONE, Checkpoint, State
from swinkit.weights.formats import base
from swinkit.weights.formats.base import Converted, require_multiple
from swinkit.weights.formats.transformers.names import (
    INTERPOLATIONS,
    SWIN_FIELDS,
    UPERNET,
    VIT_FIELDS,
    layout_of,
)
from swinkit.weights.state_dicts.layout import refuse, require_fields
from swinkit.weights.state_dicts.swin import with_last_output_norm

_OPTIONAL_POOLER = ("Swin", "Swinv2", "ViT", "DeiT")


def write_vit(checkpoint: Checkpoint, config: ViTConfig) -> Converted:
    require_fields(config, position="absolute")
    require_multiple(config, config.patch_size)
    record = _backbone_record(config, "deit" if config.distilled else "vit", VIT_FIELDS)
    record["intermediate_size"] = int(config.width * config.mlp_ratio)
    return _write_classifier(checkpoint, "DeiT" if config.distilled else "ViT", record)


def write_dinov2(checkpoint: Checkpoint, config: Dinov2Config) -> Converted:
    require_fields(config, position="absolute")
    require_multiple(config, config.patch_size)
    if config.image_size[0] != config.image_size[1]:
        refuse(f"stores positions for square images, not {config.image_size}")
    if config.mlp_ratio % 1:
        refuse(f"takes a whole mlp_ratio, not {config.mlp_ratio}")
    record = _backbone_record(config, "dinov2_with_registers" if config.registers else "dinov2", VIT_FIELDS)
    record |= {"mlp_ratio": int(config.mlp_ratio)} | (
        {"num_register_tokens": config.registers} if config.registers else {}
    )
    state = checkpoint.state | {"mask_token": torch.zeros(1, config.width)}
    if config.num_classes and config.pooling == "token":  # its head also reads the patches' mean
        state["head.weight"] = torch.cat([state["head.weight"], torch.zeros_like(state["head.weight"])], 1)
    family = "Dinov2WithRegisters" if config.registers else "Dinov2"
    return _write_classifier(replace(checkpoint, state=state), family, record)


def write_resnet(checkpoint: Checkpoint, config: ResNetConfig) -> Converted:
    record = {"model_type": "resnet", "num_channels": config.in_channels, "embedding_size": config.width}
    record |= {"hidden_sizes": config.feature_channels, "depths": config.depths, "layer_type": "bottleneck"}
    return _write_classifier(checkpoint, "ResNet", record)


def write_swin(checkpoint: Checkpoint, config: SwinConfig) -> Converted:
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
    arguments = {"add_pooling_layer": family.startswith("Swin")} if family in _OPTIONAL_POOLER and not has_head else {}
    return Converted(
        layout_of(record["model_type"], has_head).write(checkpoint), f"transformers.{name}", arguments, records
    )


def write_upernet(checkpoint: Checkpoint, config: UperNetConfig) -> Converted:
    require_fields(config, norm="batch")
    state, backbone_record = _write_swin_backbone(checkpoint.backbone())
    channels = config.backbone.feature_channels
    auxiliary = config.auxiliary_width > 0 and len(channels) > 2  # theirs always reads the third map
    heads = UPERNET.write(checkpoint.state, config)
    state |= {key: tensor for key, tensor in heads.items() if auxiliary or not key.startswith("auxiliary_head.")}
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
    base.require_same_shift(config, "transformers")
    state = with_last_output_norm(backbone.state, config)
    written = layout_of("swin", has_head=False).write(replace(backbone, state=state))
    return {BACKBONE + key: tensor for key, tensor in written.items()}, record


def _swin_record(config: SwinConfig) -> dict[str, Any]:
    require_fields(config, position=["relative", "both"], patch_norm=True, patch_pool=False, norm_eps=1e-5, shift=True)
    if config.version == 1 and len(set(config.window)) > 1:
        refuse(f"has bias tables of one size, and the windows are {config.window}")
    if config.position == "both":  # it rounds down where it sizes them
        require_multiple(config, config.patch_size)
    record = _backbone_record(config, "swinv2" if config.version == 2 else "swin", SWIN_FIELDS)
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
    resample = INTERPOLATIONS.index(preprocessing.pillow_filter)
    return record | {"resample": resample, "image_mean": preprocessing.mean, "image_std": preprocessing.std}


def folder_call(converted: Converted, folder: Path) -> str:
    return base.call(f"{converted.constructor}.from_pretrained", str(folder), **converted.arguments)
