"""UperNet on Swin as transformers and mmseg keep it: read from either, and written for transformers."""

import logging
from dataclasses import replace
from typing import Any

import torch

from swinkit._errors import UsageError
from swinkit.models import Preprocessing, SwinConfig
from swinkit.models.upernet import UperNetConfig
from swinkit.weights import adapt, foreign, layouts, peers, published, sources, values
from swinkit.weights.architecture import map_sizes
from swinkit.weights.checkpoint import BACKBONE, Checkpoint, State, Unusable, check_tensors, skeleton
from swinkit.weights.presets import ADE20K

logger = logging.getLogger("swinkit")

# Our modules by their names. As in `layouts`, the first spelling is written: transformers', then mmseg's.
_BLOCKS = {
    "head.pools.{i}": "decode_head.psp_modules.{i}.1",
    "head.fuse_pools": "decode_head.bottleneck",
    "head.laterals.{i}": "decode_head.lateral_convs.{i}",
    "head.levels.{i}": "decode_head.fpn_convs.{i}",
    "head.fuse_levels": "decode_head.fpn_bottleneck",
    "auxiliary_head.block": "auxiliary_head.convs.0",
}
_RULES = {f"{ours}.conv": f"{theirs}.conv" for ours, theirs in _BLOCKS.items()}
_RULES |= {f"{ours}.norm": f"{theirs}.batch_norm|{theirs}.bn" for ours, theirs in _BLOCKS.items()}
_RULES["head.classifier"] = "decode_head.classifier|decode_head.conv_seg"
_RULES["auxiliary_head.classifier"] = "auxiliary_head.classifier|auxiliary_head.conv_seg"
_PAIRS = [
    (ours.format(i=i), theirs)
    for i in range(values.MAX_HEAD_LIST)
    for ours, spellings in _RULES.items()
    for theirs in spellings.format(i=i).split("|")
]
_READING, _WRITING = {theirs: ours for ours, theirs in _PAIRS}, dict(reversed(_PAIRS))

_SEGFORMER = {"size": 512, "image_mean": list(ADE20K.mean), "image_std": list(ADE20K.std)}  # its processor's defaults


def read_folder(record: dict[str, Any], folder: sources.Folder, overrides: adapt.Overrides, name: str) -> Checkpoint:
    """What transformers saved. `record` is its config.json."""
    with published.reading_config():
        known = _published_backbone(record)
        count, labels = published.classes(record)
        head = {"num_classes": count, "width": record.get("hidden_size", 512)}
        head["pool_sizes"] = record.get("pool_scales", UperNetConfig.pool_sizes)
    tensors = sources.require_weights(folder, name)
    with published.reading_config():
        path = folder("preprocessor_config.json")
        processor = sources.read_json(path) if path else {}
        preprocessing = _processor(processor, _channels(tensors)) if path else None
    checkpoint = _read(tensors, replace(known, preprocessing=preprocessing), head, overrides, name)
    reduced = processor.get("do_reduce_labels") or processor.get("reduce_labels")  # its masks count classes from 1
    label_ids = tuple(str(index + 1) for index in range(count)) if reduced else None
    return replace(checkpoint, labels=labels and tuple(label.strip() for label in labels), label_ids=label_ids)


def read_bare(tensors: State, overrides: adapt.Overrides, name: str) -> Checkpoint:
    """A file with no config: mmseg's, the Swin authors', or a `state_dict` of transformers."""
    prefix = next((key.partition("decode_head.")[0] for key in tensors if "decode_head." in key), None)
    if prefix is None:
        raise Unusable("`keep_head` is for a UperNet from mmseg or transformers, and this has no decode_head.")
    tensors = {key.removeprefix(prefix): tensor for key, tensor in tensors.items()}
    checkpoint = _read(tensors, published.Published(), {}, overrides, name)
    logger.warning(f"{name}: assumed pools of {UperNetConfig.pool_sizes} and no align_corners, as in the Swin paper.")
    return checkpoint


def _published_backbone(record: dict[str, Any]) -> published.Published:
    backbone = record.get("backbone_config")
    if backbone is None:  # it was named instead, and its tensors will tell
        return published.Published({"keep_shift": True})
    if (kind := backbone.get("model_type")) != "swin":
        raise Unusable(f"its backbone is a {kind!r:.60} model. Of transformers' UperNets, swinkit reads those on swin.")
    known = published.read(backbone | {"architectures": None}, lambda file: None)
    return replace(known, fields=known.fields | {"keep_shift": True})


def _processor(record: dict[str, Any], channels: int) -> Preprocessing:
    """It squashes an image to its size. We scale the short side to that and keep the shape, as mmseg evaluates."""
    given = {key: value for key, value in record.items() if value is not None}
    found = published.processor(_SEGFORMER | given, "segformer", channels)
    return replace(found, resize=(found.resize or min(found.size)) if given.get("do_resize", True) else None)


def _channels(tensors: State) -> int:
    return next((tensor.shape[1] for key, tensor in tensors.items() if "patch_embed" in key and tensor.ndim == 4), 3)


def _read(
    tensors: State, known: published.Published, head: dict[str, Any], overrides: adapt.Overrides, name: str
) -> Checkpoint:
    try:
        backbone = _read_backbone(tensors, known, overrides, name)
        state, spelling, unknown = _read_heads(tensors, name)
        told = {"num_classes": "head.classifier.weight", "width": "head.fuse_levels.conv.weight"}
        told["auxiliary_width"] = "auxiliary_head.block.conv.weight"
        sizes = {field: len(state[key]) for field, key in told.items() if key in state and state[key].ndim}
        fields = {"backbone": backbone.config, "num_classes": 1, "auxiliary_width": 0} | sizes | head
        config = values.make(UperNetConfig, fields)
        expected = {key: t for key, t in skeleton(config).state_dict().items() if not key.startswith(BACKBONE)}
    except UsageError as error:
        raise Unusable(f"its config does not fit. {error}") from None
    state = {key: torch.tensor(0) for key in expected if key.endswith("num_batches_tracked")} | state
    check_tensors(state, expected, lambda key: spelling.get(key) or layouts.rename(key, _WRITING) or key, unknown)
    return Checkpoint(config, state, backbone.preprocessing).with_backbone(backbone)


def _read_backbone(tensors: State, known: published.Published, overrides: adapt.Overrides, name: str) -> Checkpoint:
    if known.preprocessing is None:
        guess = _processor({}, _channels(tensors))
        known = replace(known, preprocessing=guess)
        unknown = [f"{n} {getattr(guess, n)}" for n in ("mean", "std") if getattr(overrides, n) is None]
        logger.warning(f"{name}: assumed {', '.join([f'a short side of {guess.resize} (size)', *unknown])}.")
    backbone = foreign.read({key: t for key, t in tensors.items() if key.startswith(BACKBONE)}, known, overrides, name)
    config = backbone.config
    if not isinstance(config, SwinConfig) or len(config.output_norms) < len(config.depths):
        raise Unusable("its backbone is not a Swin that hands every stage's normalised map to the head.")
    if "pos_embed" in backbone.state:  # they stay as they were trained, and are resized at each call
        return backbone
    return replace(backbone, config=replace(config, image_size=backbone.preprocessing.size))


def _read_heads(tensors: State, name: str) -> tuple[State, dict[str, str], list[str]]:
    """Their tensors under our keys, the file's name for each of those, and the names that have no rule."""
    ours = {key: layouts.rename(key, _READING) for key in tensors if not key.startswith(BACKBONE)}
    auxiliary = {key: found for key, found in ours.items() if key.startswith("auxiliary_head.")}
    if auxiliary and not (all(auxiliary.values()) and "auxiliary_head.block.conv.weight" in auxiliary.values()):
        logger.warning(f"{name}: left its auxiliary head, which is not one block deep. Only training uses it.")
        ours = {key: found for key, found in ours.items() if key not in auxiliary}
    spelling = {found: key for key, found in ours.items() if found}
    return {found: tensors[key] for found, key in spelling.items()}, spelling, [key for key in ours if not ours[key]]


def transformers(checkpoint: Checkpoint) -> peers.Converted:
    """Refuses a model that UperNetForSemanticSegmentation would compute differently at the model's own size."""
    config = checkpoint.config
    assert isinstance(config, UperNetConfig)
    peers.require(config, norm=("batch",))
    backbone_state, backbone_record = _write_backbone(checkpoint.backbone())
    auxiliary = config.auxiliary_width > 0 and len(backbone_record["depths"]) > 2  # theirs reads the third map
    heads = ("head.", "auxiliary_head.") if auxiliary else ("head.",)
    state = {BACKBONE + key: tensor for key, tensor in backbone_state.items()}
    for key, tensor in checkpoint.state.items():
        if key.startswith(heads):
            state[layouts.rename(key, _WRITING) or key] = tensor.float() if tensor.is_floating_point() else tensor
    name = "UperNetForSemanticSegmentation"
    record: dict[str, Any] = {"model_type": "upernet", "architectures": [name], "backbone_config": backbone_record}
    record |= {"hidden_size": config.width, "pool_scales": config.pool_sizes, "use_auxiliary_head": auxiliary}
    if auxiliary:
        record["auxiliary_channels"] = config.auxiliary_width
        record["auxiliary_in_channels"] = 4 * backbone_record["embed_dim"]
    records = {
        "config.json": record | peers.label_record(checkpoint),
        "preprocessor_config.json": _write_processor(checkpoint.preprocessing),
    }
    return peers.Converted(state, f"transformers.{name}", {}, records)


def _write_backbone(backbone: Checkpoint) -> tuple[State, dict[str, Any]]:
    config = backbone.config
    if not isinstance(config, SwinConfig) or config.version != 1:
        peers.refuse("has no backbone like this one. Only a UperNet on Swin V1 can be written")
    stages = range(len(config.depths))
    peers.require(config, position=("relative", "both"), patch_norm=(True,), norm_eps=(1e-5,), shift=(True,))
    peers.require(config, output_norms=(tuple(stages),))
    if len(set(config.window)) > 1:
        peers.refuse(f"has bias tables of one size, and the windows are {config.window}")
    window, maps = config.window[0], map_sizes(config.image_size, config.patch_size, len(stages))
    if config.position == "both":
        peers.whole_patches(config, config.patch_size)
    if not config.keep_shift:
        if min(maps[-1]) <= window:
            peers.refuse(f"shifts even a map of {maps[-1]}, and this model does not. Give a larger size, or keep_shift")
        side = (window * config.patch_size) << stages[-1]
        logger.warning(f"On an image with a side of {side} or less, transformers will shift where this model does not.")

    record = {theirs: getattr(config, ours) for ours, theirs in published.TRANSFORMERS_SWIN.items()}
    record |= {"model_type": "swin", "image_size": config.image_size, "num_channels": config.in_channels}
    record |= {"patch_size": config.patch_size, "window_size": window, "mlp_ratio": config.mlp_ratio}
    record["use_absolute_embeddings"] = config.position == "both"
    record["out_features"] = [f"stage{stage + 1}" for stage in stages]
    last = f"output_norms.{stages[-1]}."
    state = {last + key[5:] if key.startswith("norm.") else key: tensor for key, tensor in backbone.state.items()}
    return peers.tensors(replace(backbone, state=state), layouts.transformers_layout("swin", base=False)), record


def _write_processor(preprocessing: Preprocessing) -> dict[str, Any]:
    """Segformer's, which can only squash: to the shape of the training crop, at the scale of `resize`."""
    scale = (preprocessing.resize or min(preprocessing.size)) / min(preprocessing.size)
    height, width = (round(side * scale) for side in preprocessing.size)
    record = peers.processor(replace(preprocessing, size=(height, width), resize=None))
    return record | {"image_processor_type": "SegformerImageProcessor", "do_resize": preprocessing.resize is not None}
