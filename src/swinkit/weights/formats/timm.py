"""timm's Swin V1, Swin V2, ViT, DeiT, DINOv2 and ResNet: a bare state dict, or a folder as on the Hub."""

import math
import re
from pathlib import Path
from typing import Any

import torch

from swinkit._log import log
from swinkit._validation import from_fields, to_tuple
from swinkit.models import Dinov2Config, Preprocessing, ResNetConfig, SwinConfig, ViTConfig
from swinkit.models.backbones.transformer import TransformerConfig
from swinkit.weights.checkpoint import Checkpoint, State, Unusable
from swinkit.weights.formats import base, torchvision
from swinkit.weights.formats.base import Converted, Format, require_setting
from swinkit.weights.sources import Folder
from swinkit.weights.state_dicts.dinov2 import DINOV2_BLOCK, DINOV2_RULES, Dinov2Layout
from swinkit.weights.state_dicts.layout import BLOCK, refuse, require_fields, same
from swinkit.weights.state_dicts.source import Metadata, Renamed
from swinkit.weights.state_dicts.swin import SWIN_BLOCK, SWIN_RULES, SwinLayout, merging_rules
from swinkit.weights.state_dicts.vit import ViTLayout

# timm's argument for each of our config fields.
_FIELDS = {"width": "embed_dim", "depth": "depth", "depths": "depths", "heads": "num_heads", "qkv_bias": "qkv_bias"}
_ARCHITECTURE = re.compile(
    r"swin_\w+|swinv2_[a-z]+_window(?:(?P<pretrained>\d+)to)?(?P<window>\d+)_\w+"
    r"|(?:vit|deit)_(?P<vit_size>tiny|small|base|large|huge|giant|gigantic)(?:_distilled)?_patch\d+_\d+(?:_miil)?"
    r"|vit_(?P<dinov2_size>small|base|large)_patch14(?P<registers>_reg4)?_dinov2"
    r"|(?P<resnet>(?:tv_)?resnet(?:26|50|101|152|200))"
)
_VIT_HEADS = {"tiny": 3, "small": 6, "base": 12}  # the larger ones have 16
# These change what a model computes, and none of its tensors.
_UNSUPPORTED = ("act_layer", "norm_layer", "head_dim", "pool_include_prefix", "aa_layer", "block_args")


def shifts_padded_map(config: SwinConfig) -> bool:
    """Whether some shifted windows overhang their map. timm differs there: it shifts first, and we pad first."""
    return any(
        depth > 1 and side % window and (side > window or config.keep_shift)
        for depth, window, sides in zip(config.depths, config.window, config.map_sizes(config.image_size), strict=True)
        for side in sides
    )


class _SwinLayout(SwinLayout):
    def infer_config(self, renamed: Renamed) -> SwinConfig:
        config = super().infer_config(renamed)
        if renamed.source.metadata.fields and shifts_padded_map(config):
            log.warning(
                f"{renamed.source.name}: windows {config.window} do not divide its maps at {config.image_size}. "
                "timm shifts before it pads and swinkit after, so the outputs will differ from timm's."
            )
        return config


_SWIN = _SwinLayout(  # the second spellings are those of `features_only` models
    library="timm",
    rules=SWIN_RULES | {"head": "head.fc"} | merging_rules("layers.{s}.downsample", "layers_{s}.downsample"),
    block="layers.{s}.blocks.{b}|layers_{s}.blocks.{b}",
    block_rules=SWIN_BLOCK,
    implied_fields={"patch_norm": True},
)
_VIT = ViTLayout(  # DeiT's authors use the same names, and so do we
    library="timm",
    rules=same("patch_embed.proj", "cls_token", "dist_token", "pos_embed", "norm", "head", "head_dist"),
    block="blocks.{b}",
    block_rules=BLOCK,
)


class _Dinov2Layout(Dinov2Layout):
    def infer_config(self, renamed: Renamed) -> Dinov2Config:
        """With registers, timm keeps the class token's position in the token itself."""
        positions = renamed.state.get("pos_embed")
        if "register_tokens" in renamed.state and positions is not None and positions.ndim == 3:
            renamed.state["pos_embed"] = torch.cat([torch.zeros_like(positions[:, :1]), positions], 1)
        return super().infer_config(renamed)


_DINOV2 = _Dinov2Layout(
    library="timm",
    rules=DINOV2_RULES | {"register_tokens": "reg_token"},
    block="blocks.{b}",
    block_rules=DINOV2_BLOCK,
    implied_fields={"antialias": True},
)


def _read_metadata(record: dict[str, Any], folder: Folder) -> Metadata | None:
    if "architecture" not in record:
        return None
    name = _ARCHITECTURE.fullmatch(record["architecture"])
    if not name:
        raise Unusable(f"timm's {record['architecture']!r:.60} is not a plain Swin, ViT, DeiT, DINOv2 or ResNet.")
    args, data = record.get("model_args") or {}, record.get("pretrained_cfg") or record
    vit_size = name["vit_size"] or name["dinov2_size"]
    require_setting(record | args, "global_pool", "token" if vit_size else "avg")
    require_setting(args, "no_embed_class", True if name["registers"] else None)
    require_setting(args, "output_stride", 32)
    for unsupported in _UNSUPPORTED:
        require_setting(args, unsupported, None)

    fields = {ours: args[theirs] for ours, theirs in _FIELDS.items() if theirs in args}
    fields["image_size"] = to_tuple("img_size", args.get("img_size", data.get("input_size", (3, 224, 224))[1:]), 2)
    fields["num_classes"] = record.get("num_classes", data.get("num_classes", 1000))
    window = None
    if vit_size:
        fields.setdefault("heads", _VIT_HEADS.get(vit_size, 16))
    elif not name["resnet"]:
        fields["keep_shift"] = bool(args.get("always_partition"))
    if name["window"]:
        window = to_tuple("window_size", args.get("window_size", int(name["window"])), 1)
        fields["pretrained_window"] = base.read_pretrained_windows(
            args, (12, 12, 12, 6) if name["pretrained"] else None
        )
    labels, label_ids = _read_labels(record, data, fields["num_classes"])
    preprocessing = _read_preprocessing(data, fields["image_size"])
    return Metadata(fields, window=window, preprocessing=preprocessing, labels=labels, label_ids=label_ids)


def _read_preprocessing(data: dict[str, Any], size: tuple[int, int]) -> Preprocessing:
    crop, mode = data.get("crop_pct") or 0.875, data.get("crop_mode") or "center"
    squashes = (mode, crop) == ("squash", 1)
    if mode != "center" and not squashes:
        log.warning(f"swinkit takes a centre crop in place of timm's crop_mode {mode!r:.20}.")
    given = {name: data[name] for name in ("interpolation", "mean", "std") if name in data}
    resize = None if squashes else math.floor(min(size) / crop)
    return from_fields(Preprocessing, given | {"size": size, "resize": resize})


def _read_labels(
    record: dict[str, Any], data: dict[str, Any], count: int
) -> tuple[tuple[str, ...] | None, tuple[str, ...] | None]:
    """Labels and label ids. Where timm has descriptions, those are the labels, and its names are the ids."""
    names = record.get("label_names") or data.get("label_names")
    if names and isinstance(names, dict):
        names = [names.get(str(index), index) for index in range(1 + max(map(int, names)))[:count]]
    names = tuple(map(str, names)) if names else None
    if names and (descriptions := record.get("label_descriptions") or data.get("label_descriptions")):
        return tuple(str(descriptions.get(name, name)) for name in names), names
    return names, None


def _shared_arguments(config: TransformerConfig) -> dict[str, Any]:
    arguments = {theirs: getattr(config, ours) for ours, theirs in _FIELDS.items() if hasattr(config, ours)}
    arguments |= {"img_size": config.image_size, "patch_size": config.patch_size, "in_chans": config.in_channels}
    arguments |= {"num_classes": config.num_classes, "mlp_ratio": config.mlp_ratio}
    return arguments | base.norm_layer_argument(config)


def swin_arguments(config: SwinConfig) -> dict[str, Any]:
    """Those that timm's classes and the authors' have in common."""
    require_fields(config, shift=True, output_norms=(), patch_pool=False)
    arguments = _shared_arguments(config)
    if config.version == 2:
        arguments["pretrained_window_sizes"] = config.pretrained_window or (0,) * len(config.depths)
    return arguments


def _write_swin(checkpoint: Checkpoint, config: SwinConfig) -> Converted:
    arguments, maps = swin_arguments(config), config.map_sizes(config.image_size)
    base.require_multiple(config, config.patch_size)
    require_fields(config, position="relative", patch_norm=True, norm_eps=1e-5)
    if shifts_padded_map(config):
        refuse(f"shifts before it pads, and windows {config.window} do not divide the maps {maps}")
    if config.keep_shift:
        arguments["always_partition"] = True
    elif any(min(sides) < window for sides, window in zip(maps, config.window, strict=True)):
        refuse(f"shrinks a window to its map, and windows {config.window} exceed the maps {maps}")
    if config.version == 2:
        name, arguments["window_size"] = "swinv2_tiny_window8_256", base.single_window(config)
    else:  # as pairs, or it would read two stages' windows as the sides of one
        windows = config.window[0] if len(set(config.window)) == 1 else [(side, side) for side in config.window]
        name, arguments["window_size"] = "swin_tiny_patch4_window7_224", windows
    return _converted(checkpoint, _SWIN.write(checkpoint), name, arguments)


def write_vit(checkpoint: Checkpoint, config: ViTConfig) -> Converted:
    require_fields(config, position="absolute")
    base.require_multiple(config, config.patch_size)
    name = "deit_base_distilled_patch16_224" if config.distilled else "vit_base_patch16_224"
    return _converted(checkpoint, _VIT.write(checkpoint), name, _shared_arguments(config))


def _write_dinov2(checkpoint: Checkpoint, config: Dinov2Config) -> Converted:
    require_fields(config, position="absolute", pooling="token")
    base.require_multiple(config, config.patch_size)
    state, name, arguments = _DINOV2.write(checkpoint), "vit_small_patch14_dinov2", _shared_arguments(config)
    if config.registers:
        name, arguments["reg_tokens"], positions = "vit_small_patch14_reg4_dinov2", config.registers, state["pos_embed"]
        state |= {"cls_token": state["cls_token"] + positions[:, :1], "pos_embed": positions[:, 1:]}
    return _converted(checkpoint, state, name, arguments)


def _write_resnet(checkpoint: Checkpoint, config: ResNetConfig) -> Converted:
    torchvision.require_usual_resnet(config)
    arguments = {"layers": config.depths, "in_chans": config.in_channels, "num_classes": config.num_classes}
    return _converted(checkpoint, torchvision.RESNET.write(checkpoint), "resnet50", arguments)


def _converted(checkpoint: Checkpoint, state: State, name: str, arguments: dict[str, Any]) -> Converted:
    """`name` is any of timm's architectures of the right class, since the arguments set all its sizes."""
    config, preprocessing, short = checkpoint.config, checkpoint.preprocessing, checkpoint.preprocessing.resize
    record = {
        "architecture": name,
        "num_classes": config.num_classes,
        "model_args": {key: value for key, value in arguments.items() if key != "norm_layer"},
        "pretrained_cfg": {
            "input_size": (config.in_channels, *preprocessing.size),
            "fixed_input_size": "img_size" in arguments,
            "interpolation": preprocessing.interpolation,
            "crop_pct": _crop_fraction(min(preprocessing.size), short) if short else 1.0,
            "crop_mode": "center" if short else "squash",
            "mean": preprocessing.mean,
            "std": preprocessing.std,
        },
    }
    if checkpoint.labels:
        record["label_names"] = checkpoint.label_ids or checkpoint.labels
    if checkpoint.labels and checkpoint.label_ids:
        record["label_descriptions"] = dict(zip(checkpoint.label_ids, checkpoint.labels, strict=True))
    return Converted(state, f"timm.models.{name}", arguments, {"config.json": record})


def _crop_fraction(side: int, short: int) -> float:
    """timm resizes to floor(side / fraction), which rounding can leave one pixel short."""
    return side / short if math.floor(side / (side / short)) == short else math.nextafter(side / short, 0)


def _folder_call(converted: Converted, folder: Path) -> str:
    not_in_json = {key: value for key, value in converted.arguments.items() if key == "norm_layer"}
    return base.call("timm.create_model", f"local-dir:{folder}", pretrained=True, **not_in_json)


FORMAT = Format(
    layouts=[_SWIN, _VIT, _DINOV2],
    read_metadata=_read_metadata,
    writers={"swin": _write_swin, "vit": write_vit, "dinov2": _write_dinov2, "resnet": _write_resnet},
    folder_call=_folder_call,
)
