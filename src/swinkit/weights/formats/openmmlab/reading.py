"""Reads a whole detector or segmenter, and refuses by name each part or setting that it would not compute alike."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from swinkit._errors import UsageError
from swinkit._log import log, muted
from swinkit._validation import from_fields
from swinkit.models import SwinConfig
from swinkit.models.heads import HEADS, config_class
from swinkit.weights.checkpoint import BACKBONE, Checkpoint, State, UnsupportedHead, Unusable, listing
from swinkit.weights.formats.openmmlab import backbone, classes, config_text, pipeline
from swinkit.weights.state_dicts.head import HeadLayout
from swinkit.weights.state_dicts.settings import Free, Settings
from swinkit.weights.state_dicts.source import Metadata, Source

ReadBackbone = Callable[[Source], Checkpoint]

# Every detector and segmenter of OpenMMLab's has one of these. transformers' UperNet has a decode_head too.
_HEAD = re.compile(r"(.*?\.|)(rpn_head|bbox_head|panoptic_head|mask_head|decode_head)\.")
_OF_TRANSFORMERS = "decode_head.classifier.weight"
_BACKBONE_ALONE = "For the backbone alone, give keep_head=False (--no-keep-head)."
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")


def read_whole(layouts: Sequence[HeadLayout], source: Source, read_backbone: ReadBackbone) -> Checkpoint | None:
    """None for a file that has no such head, or where the backbone alone is wanted."""
    tensors = _model_tensors(source.tensors)
    if tensors is None or source.overrides.keep_head is False or source.overrides.num_classes == 0:
        return None
    source = replace(source, tensors=tensors)
    try:
        return _read(layouts, source, _stored_config(source), read_backbone)
    except (Unusable, UsageError) as error:
        problem = str(error) if isinstance(error, Unusable) else f"its config does not fit. {error}"
    try:
        with muted():
            read_backbone(source)
    except (Unusable, UsageError):  # so the backbone alone is no way out
        raise Unusable(problem) from None
    raise UnsupportedHead(f"Cannot load {source.name}: {problem} {_BACKBONE_ALONE}", problem)


def _model_tensors(tensors: State) -> State | None:
    """Without any prefix, and without the second copy of each that mmdet 2's EMA hook keeps."""
    tensors = {_WRAPPERS.sub("", key): tensor for key, tensor in tensors.items()}
    prefixes = {match[1] for key in tensors if (match := _HEAD.match(key))}
    prefixes = {prefix for prefix in prefixes if any(key.startswith(prefix + BACKBONE) for key in tensors)}
    if not prefixes:
        return None
    prefix = min(prefixes, key=lambda prefix: ("ema" in prefix.lower(), len(prefix), prefix))
    own = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if not key.startswith("ema_")}
    return None if _OF_TRANSFORMERS in own else own


def _stored_config(source: Source) -> Settings:
    text = source.meta.get("cfg") or source.meta.get("config")
    if not isinstance(text, str):
        return Settings({})
    try:
        config = config_text.parse(text)
        if not isinstance(model := config.get("model", {}), dict):
            raise Unusable(f"its config has model={model!r:.100}.")
    except Unusable as error:
        _overrule(source, str(error), "the published models' settings")
        return Settings({})
    if isinstance(test := config.get("test_cfg"), dict) and "type" not in test and not model.get("test_cfg"):
        config["model"] = model | {"test_cfg": test}  # where it stood before mmdet 2.9. In 3.x this is a loop
    return Settings(config)


def _overrule(source: Source, problem: str, instead: str) -> None:
    """For what the weights do not depend on: refuse the file, unless the user insists on its head."""
    if not source.overrides.keep_head:
        ways = f"To take {instead}, give keep_head=True (--keep-head). {_BACKBONE_ALONE}"
        raise UnsupportedHead(f"Cannot load {source.name}: {problem} {ways}", problem, keep_head=True)
    log.warning(f"{source.name}: {problem} Took {instead}, so the results differ from OpenMMLab's.")


def _read(layouts: Sequence[HeadLayout], source: Source, config: Settings, read_backbone: ReadBackbone) -> Checkpoint:
    model = config["model"]
    layout = _choose_layout(layouts, source.tensors, model)
    task = HEADS[layout.heads[0]].task
    if model["backbone.type"]:
        _require_no_differences(model["backbone.type"].differences("SwinTransformer"))
    steps = pipeline.read(config, task)
    body = _read_backbone(source, steps, read_backbone)

    tensors = {key: tensor for key, tensor in source.tensors.items() if not key.startswith(BACKBONE)}
    fields = layout.infer_fields(tensors, model, body.config.backbone) | {"backbone": body.config}
    fields |= {"pad_multiple": steps.pad_multiple} if task == "detect" else {}
    dense = from_fields(config_class(task, fields.get("head", layout.heads[0])), fields)

    described = layout.describe(dense) | {"backbone": backbone.describe(body.config), "data_preprocessor": Free()}
    is_partial = _is_partial(config)
    if model:
        _require_no_differences(model.differences(described | {"test_cfg": Free()}, is_partial))
    state = layout.read(tensors, dense)
    if model["test_cfg"]:
        steps.lacking += model["test_cfg"].differences(described["test_cfg"], is_partial)
    if steps.lacking:
        _overrule(source, _lacks(steps.lacking), "swinkit's own steps before and after the model")
    _report_assumptions(source, config, steps, dense.in_channels)

    labels = classes.read_labels(source, config, task, dense.num_classes)
    palette = classes.read_palette(source, config, dense.num_classes)
    values = classes.read_mask_values(source, config, dense.num_classes) if task == "segment" else None
    return Checkpoint(dense, state, body.preprocessing, labels, values, palette=palette).with_backbone(body)


def _is_partial(config: Settings) -> bool:
    """If so, a setting that it lacks is the published one, and not the default of OpenMMLab's class."""
    return "_base_" in config.value or not config["model.type"]


def _choose_layout(layouts: Sequence[HeadLayout], tensors: State, model: Settings) -> HeadLayout:
    """By the config's word if there is one, since other models have the same tensors as these, and more."""
    kind = model["type"].value
    for layout in layouts:
        if kind in layout.types if kind else any(key.startswith(layout.marker) for key in tensors):
            return layout
    if kind:
        raise Unusable(_lacks([f"model.type={kind!r:.60}"]))
    parts = dict.fromkeys(".".join(key.split(".")[:2]) for key in tensors if _HEAD.match(key))
    raise Unusable(f"it has a head that swinkit lacks, with {listing(parts, 8)}.")


def _require_no_differences(differences: Iterable[str]) -> None:
    if settings := list(differences):
        raise Unusable(_lacks(settings))


def _lacks(settings: list[str]) -> str:
    return f"its config has {listing(dict.fromkeys(settings))}, which swinkit lacks."


def _read_backbone(source: Source, steps: pipeline.Pipeline, read_backbone: ReadBackbone) -> Checkpoint:
    tensors = {key: tensor for key, tensor in source.tensors.items() if key.startswith(BACKBONE)}
    metadata = Metadata({"keep_shift": True}, preprocessing=steps.preprocessing)
    body = read_backbone(replace(source, tensors=tensors, metadata=metadata))
    config, state, preprocessing = body.config, dict(body.state), body.preprocessing
    if not isinstance(config, SwinConfig) or not config.output_norms or config.num_classes:
        raise Unusable("its backbone is not a Swin with a norm on each map that it hands to the head.")
    first = config.output_norms[0]
    if config.output_norms != tuple(range(first, len(config.depths))):
        raise Unusable(f"its backbone hands over only the maps {config.output_norms}.")
    for stage, width in enumerate(config.feature_channels[:first]):  # the head does not read these maps
        state |= {f"output_norms.{stage}.weight": torch.ones(width), f"output_norms.{stage}.bias": torch.zeros(width)}
    if steps.is_bgr and config.in_channels == 3:
        stem = f"{config.input_layer}.weight"
        state[stem] = state[stem].flip(1)
        preprocessing = replace(preprocessing, mean=preprocessing.mean[::-1], std=preprocessing.std[::-1])
    return Checkpoint(config.headless(), state, preprocessing)


def _report_assumptions(source: Source, config: Settings, steps: pipeline.Pipeline, channels: int) -> None:
    known = steps.preprocessing
    if steps.is_bgr and channels == 3:
        log.warning(f"{source.name} was trained on BGR images. Reordered its first layer, so that it takes RGB.")
    values: dict[str, Any] = {"size": known.size, "mean": known.mean, "std": known.std}
    assumed = [f"{name} {values[name]}" for name in steps.assumed if getattr(source.overrides, name) is None]
    if _is_partial(config):
        has = "only a part of its config" if config["model"] else "no config"
        including = f", with {', '.join(assumed)}" if assumed else ""
        log.warning(f"{source.name} holds {has}. Assumed the published models' settings for the rest{including}.")
    elif assumed:
        log.warning(f"{source.name} does not say how to prepare images. Assumed {', '.join(assumed)}.")
