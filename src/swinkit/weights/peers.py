"""Writing a model for another library: its tensors in that layout, and the arguments that build its class.

Each function refuses a model that the library's class would compute differently at the model's own size.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from swinkit.models import Config, Preprocessing, SwinConfig, ViTConfig
from swinkit.ops.reference import relative_bias, shift_mask
from swinkit.weights import layouts, packing, published
from swinkit.weights.architecture import map_sizes, shifts_padded_map
from swinkit.weights.checkpoint import Checkpoint, State, Unusable


@dataclass(frozen=True)
class Converted:
    state: State
    constructor: str
    arguments: dict[str, Any]
    records: dict[str, dict[str, Any]] = field(default_factory=dict)  # JSON files, where it has a folder format


def official(checkpoint: Checkpoint) -> Converted:
    config = checkpoint.trunk
    if isinstance(config, ViTConfig):  # DeiT's classes extend timm's
        name = "DistilledVisionTransformer" if config.distilled else "VisionTransformer"
        return Converted(tensors(checkpoint, layouts.TIMM_VIT), f"models.{name}", _timm_arguments(config))
    require(config, position=("relative", "both"), keep_shift=(False,))
    arguments = _timm_arguments(config) | {"ape": config.position == "both", "patch_norm": config.patch_norm}
    arguments["window_size"] = _one_window(config)
    for stage, (sides, window) in enumerate(zip(_maps(config), config.window, strict=True)):
        if any(side % window for side in sides) or min(sides) == window < max(sides):
            refuse(f"needs whole windows, and shifts both axes or neither: stage {stage + 1} is {sides}, by {window}")
    whole_patches(config, config.patch_size << len(config.depths) - 1)
    name = "swin_transformer_v2.SwinTransformerV2" if config.version == 2 else "swin_transformer.SwinTransformer"
    return Converted(tensors(checkpoint, layouts.OFFICIAL_SWIN, _buffers(config, True)), f"models.{name}", arguments)


def timm(checkpoint: Checkpoint) -> Converted:
    config, preprocessing = checkpoint.trunk, checkpoint.preprocessing
    arguments = _timm_arguments(config)
    whole_patches(config, config.patch_size)
    if isinstance(config, ViTConfig):
        layout = layouts.TIMM_VIT
        name = "deit_base_distilled_patch16_224" if config.distilled else "vit_base_patch16_224"
    else:
        require(config, position=("relative",), patch_norm=(True,), norm_eps=(1e-5,))
        if shifts_padded_map(config):
            refuse(f"shifts before it pads, and windows {config.window} do not divide the maps {_maps(config)}")
        if config.keep_shift:
            arguments["always_partition"] = True
        elif any(min(sides) < window for sides, window in zip(_maps(config), config.window, strict=True)):
            refuse(f"shrinks a window to its map, and windows {config.window} exceed the maps {_maps(config)}")
        arguments["window_size"] = _one_window(config) if config.version == 2 else _timm_windows(config)
        layout = layouts.TIMM_SWIN
        name = "swinv2_tiny_window8_256" if config.version == 2 else "swin_tiny_patch4_window7_224"

    short = preprocessing.resize
    record = {
        "architecture": name,
        "num_classes": config.num_classes,
        "model_args": {key: value for key, value in arguments.items() if key != "norm_layer"},
        "pretrained_cfg": {
            "input_size": (config.in_channels, *preprocessing.size),
            "fixed_input_size": True,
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
    return Converted(tensors(checkpoint, layout), f"timm.models.{name}", arguments, {"config.json": record})


def torchvision(checkpoint: Checkpoint) -> Converted:
    config = checkpoint.trunk
    require(config, in_channels=(3,), qkv_bias=(True,))
    whole_patches(config, config.patch_size)
    if not config.num_classes:
        refuse("always has a head. Add one with num_classes")
    arguments = {"num_classes": config.num_classes} | _norm_layer(config)
    if isinstance(config, ViTConfig):
        require(config, position=("absolute",), distilled=(False,))
        if config.image_size[0] != config.image_size[1]:
            refuse(f"takes square images, not {config.image_size}")
        arguments |= {"image_size": config.image_size[0], "patch_size": config.patch_size, "num_layers": config.depth}
        arguments |= {"num_heads": config.heads, "hidden_dim": config.width, "mlp_dim": _hidden(config)}
        return Converted(
            tensors(checkpoint, layouts.TORCHVISION_VIT), "torchvision.models.VisionTransformer", arguments
        )

    require(config, position=("relative",), patch_norm=(True,), shift=(True,), keep_shift=(False,), output_norms=((),))
    if len(set(config.window)) > 1 or (config.pretrained_window or config.window) != config.window:
        pretrained = f", pretrained with {config.pretrained_window}" if config.pretrained_window else ""
        refuse(f"has one window for all stages and no pretraining window, and these are {config.window}{pretrained}")
    arguments |= {"patch_size": [config.patch_size] * 2, "embed_dim": config.width, "depths": list(config.depths)}
    arguments |= {"num_heads": list(config.heads), "window_size": [config.window[0]] * 2, "mlp_ratio": config.mlp_ratio}
    if config.version == 2:
        arguments |= {"block": _Code("SwinTransformerBlockV2"), "downsample_layer": _Code("PatchMergingV2")}
    state = tensors(checkpoint, layouts.TORCHVISION_SWIN, _buffers(config, False))
    return Converted(state, "torchvision.models.swin_transformer.SwinTransformer", arguments)


def transformers(checkpoint: Checkpoint) -> Converted:
    config = checkpoint.trunk
    if isinstance(config, ViTConfig):
        require(config, position=("absolute",))
        whole_patches(config, config.patch_size)
        kind, name = ("deit", "DeiT") if config.distilled else ("vit", "ViT")
        names = published.TRANSFORMERS_VIT
        record: dict[str, Any] = {"intermediate_size": _hidden(config)}
    else:
        require(config, position=("relative", "both"), patch_norm=(True,), norm_eps=(1e-5,), keep_shift=(False,))
        require(config, shift=(True,), output_norms=((),))
        kind, name = ("swinv2", "Swinv2") if config.version == 2 else ("swin", "Swin")
        names = published.TRANSFORMERS_SWIN
        record = {"window_size": _one_window(config), "mlp_ratio": config.mlp_ratio}
        record["use_absolute_embeddings"] = config.position == "both"
        if any(min(sides) <= window < max(sides) for sides, window in zip(_maps(config), config.window, strict=True)):
            refuse(f"shifts both axes or neither, and windows {config.window} cover one side of {_maps(config)}")
        if config.version == 2 or config.position == "both":  # it rounds down where it sizes windows and positions
            whole_patches(config, config.patch_size << (len(config.depths) - 1) * (config.version == 2))
        if config.version == 2:
            record["pretrained_window_sizes"] = config.pretrained_window or (0,) * len(config.depths)
        elif len(set(config.window)) > 1:
            refuse(f"has bias tables of one size, and the windows are {config.window}")

    head = "ForImageClassificationWithTeacher" if kind == "deit" else "ForImageClassification"
    name += head if config.num_classes else "Model"
    height, width = config.image_size
    record |= {theirs: getattr(config, ours) for ours, theirs in names.items()}
    record |= {
        "model_type": kind,
        "architectures": [name],
        "image_size": height if height == width else (height, width),
    }
    record |= {"patch_size": config.patch_size, "num_channels": config.in_channels, "hidden_act": "gelu"}
    if config.num_classes:
        record |= label_record(checkpoint)
    if checkpoint.multi_label:
        record["problem_type"] = "multi_label_classification"
    state = tensors(checkpoint, layouts.transformers_layout(kind, base=config.num_classes > 0))
    records = {"config.json": record, "preprocessor_config.json": processor(checkpoint.preprocessing)}
    arguments = {} if config.num_classes else {"add_pooling_layer": kind.startswith("swin")}
    return Converted(state, f"transformers.{name}", arguments, records)


def label_record(checkpoint: Checkpoint) -> dict[str, Any]:
    labels = checkpoint.labels or tuple(f"LABEL_{index}" for index in range(checkpoint.config.num_classes))
    return {"id2label": dict(enumerate(labels)), "label2id": {label: i for i, label in enumerate(labels)}}


def processor(preprocessing: Preprocessing) -> dict[str, Any]:
    """ViT's processor squashes; BiT's resizes the short side and crops."""
    size = dict(zip(("height", "width"), preprocessing.size, strict=True))
    record: dict[str, Any] = {"image_processor_type": "ViTImageProcessor", "size": size}
    if preprocessing.resize:
        record = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": preprocessing.resize}}
        record |= {"do_center_crop": True, "crop_size": size, "do_convert_rgb": len(preprocessing.mean) == 3}
    resample = next(number for number, name in published.RESAMPLING.items() if name == preprocessing.interpolation)
    return record | {"resample": resample, "image_mean": preprocessing.mean, "image_std": preprocessing.std}


def _timm_arguments(config: Config) -> dict[str, Any]:
    """Those that the authors' classes and timm's have in common."""
    arguments = {theirs: getattr(config, ours) for ours, theirs in published.TIMM.items() if hasattr(config, ours)}
    arguments |= {"img_size": config.image_size, "patch_size": config.patch_size, "in_chans": config.in_channels}
    arguments |= {"num_classes": config.num_classes, "mlp_ratio": config.mlp_ratio} | _norm_layer(config)
    if isinstance(config, ViTConfig):
        require(config, position=("absolute",))
        whole_patches(config, config.patch_size)
        return arguments
    require(config, shift=(True,), output_norms=((),))
    if config.version == 2:
        arguments["pretrained_window_sizes"] = config.pretrained_window or (0,) * len(config.depths)
    return arguments


class _Code(str):
    """An argument that is a Python name, to be shown without quotes."""

    __repr__ = str.__str__


def _norm_layer(config: Config) -> dict[str, Any]:
    usual = type(config).norm_eps
    return {} if config.norm_eps == usual else {"norm_layer": _Code(f"partial(nn.LayerNorm, eps={config.norm_eps})")}


def tensors(checkpoint: Checkpoint, layout: layouts.Layout, buffers: State | None = None) -> State:
    config = checkpoint.trunk
    names = layout.writing(config.depths if isinstance(config, SwinConfig) else (config.depth,))
    state = packing.unpack({key: tensor.float() for key, tensor in checkpoint.state.items()}, layout) | (buffers or {})
    return {layouts.rename(key, names) or key: tensor for key, tensor in state.items()}


def _buffers(config: SwinConfig, authors: bool) -> State:
    """What the authors' classes and torchvision's need in a file that they load strictly."""
    buffers: State = {}
    for stage, ((rows, columns), size) in enumerate(zip(_maps(config), config.window, strict=True)):
        index = relative_bias(torch.arange((2 * size - 1) ** 2)[:, None], size)[0]
        shared = {"attn.relative_position_index": index if authors else index.flatten()}
        if config.version == 2:
            side = torch.arange(1.0 - size, size) / max((config.pretrained_window or config.window)[stage] - 1, 1) * 8
            side = side.sign() * (side.abs() + 1).log2() / 3
            shared["attn.relative_coords_table"] = torch.cartesian_prod(side, side).view(1, len(side), len(side), 2)
        shifted = dict(shared)
        if authors and min(rows, columns) > size:
            shifted["attn_mask"] = shift_mask(rows, columns, size, size // 2, size // 2, index.device)
        for block in range(config.depths[stage]):
            buffers |= {f"stages.{stage}.blocks.{block}.{k}": v for k, v in (shifted if block % 2 else shared).items()}
    return buffers


def _maps(config: SwinConfig) -> list[tuple[int, int]]:
    return map_sizes(config.image_size, config.patch_size, len(config.depths))


def _one_window(config: SwinConfig) -> int:
    """For a class that takes one window and shrinks it to each stage's map."""
    window = max(config.window)
    shrunk = tuple(window if config.keep_shift else min(window, *sides) for sides in _maps(config))
    if shrunk != config.window:
        refuse(f"would use windows {shrunk} at {config.image_size}, and the model's are {config.window}")
    if any(own < window and rows != columns for own, (rows, columns) in zip(shrunk, _maps(config), strict=True)):
        refuse(f"cannot shrink a window of {window} to a square on the maps {_maps(config)}")
    return window


def _timm_windows(config: SwinConfig) -> Any:
    """It would read two numbers as the sides of one window."""
    return config.window[0] if len(set(config.window)) == 1 else [(window, window) for window in config.window]


def _crop_fraction(side: int, short: int) -> float:
    """timm resizes to floor(side / fraction)."""
    return side / short if math.floor(side / (side / short)) == short else math.nextafter(side / short, 0)


def _hidden(config: ViTConfig) -> int:
    return int(config.width * config.mlp_ratio)


def whole_patches(config: Config, stride: int) -> None:
    if any(side % stride for side in config.image_size):
        refuse(f"needs sides that are multiples of {stride}, and the model's size is {config.image_size}")


def require(config: object, **allowed: tuple) -> None:
    for name, choices in allowed.items():
        if getattr(config, name) not in choices:
            refuse(f"cannot express {name}={getattr(config, name)!r}")


def refuse(reason: str) -> NoReturn:
    raise Unusable(f"its class {reason}.")
