"""`swinkit.create`: a preset with fresh weights, and with any fields changed."""

import dataclasses
from dataclasses import replace
from typing import Any

from swinkit._errors import UsageError, suggest
from swinkit._log import log
from swinkit._validation import from_fields, to_tuple
from swinkit.data.preprocess import override_preprocessing
from swinkit.models import DenseConfig, Network
from swinkit.models.heads import config_class, heads_for
from swinkit.weights.adapt import with_normalisation
from swinkit.weights.memory import require_memory
from swinkit.weights.presets import PRESETS, Preset, is_preset, suggest_preset


def create(preset: str, **fields: Any) -> Network:
    """A preset's architecture with fresh weights, in training mode.

    `fields` are those of the backbone's config, and `size`, `mean` and `std` as in `load`.

    A segmenter or a detector also takes its head's fields, and a classifier's preset as `backbone`. A name that a
    backbone has too means the backbone's, so the head's `width` is `head_width`.
    """
    base = _preset(preset)
    fields = {name: value for name, value in fields.items() if value is not None}
    if base.head and "backbone" in fields:
        base = _on_backbone(base, fields.pop("backbone"))
    mean, std = fields.pop("mean", None), fields.pop("std", None)
    size = fields.pop("size", fields.get("image_size"))
    if size is not None:
        fields["image_size"] = to_tuple("size", size, 2)
    usual = base.config
    config = _with_dense_fields(usual, fields) if isinstance(usual, DenseConfig) else usual.with_fields(fields)
    preprocessing = override_preprocessing(
        base.preprocessing.for_new_channels(config.in_channels), size=fields.get("image_size")
    )
    preprocessing = with_normalisation(preprocessing, mean, std)
    preprocessing.check(config.in_channels)
    require_memory(config)
    model = config.build()
    model.preprocessing = preprocessing
    return model


def _preset(name: Any) -> Preset:
    if not is_preset(name):
        raise UsageError(f"{name!r:.60} is not a preset.{suggest_preset(str(name))} `swinkit info` lists them.")
    return PRESETS[name]


def _on_backbone(dense: Preset, name: Any) -> Preset:
    """The head and the size of one preset, on the backbone of another."""
    other = _preset(name)
    if other.head:
        raise UsageError(f"backbone takes a classifier's preset, such as swin_t or vit_b16, not {name}.")
    backbone = replace(other.backbone.for_dense_preset(), image_size=dense.backbone.image_size)
    preprocessing = replace(dense.preprocessing, mean=other.preprocessing.mean, std=other.preprocessing.std)
    return replace(dense, backbone=backbone, preprocessing=preprocessing)


def _with_dense_fields(base: DenseConfig, given: dict[str, Any]) -> DenseConfig:
    """Giving another `head` keeps the preset's values of the fields that both heads have, with the same default."""
    kind = config_class(base.task, given["head"]) if "head" in given and "head" in vars(base) else type(base)
    of_backbone = vars(base.backbone).keys() - {"num_classes"}
    of_head = {f"head_{name}" if name in of_backbone else name: name for name in _defaults(kind)}
    for name in given.keys() - of_backbone - of_head.keys():
        if not any(name in _defaults(config_class(base.task, head)) for head in heads_for(base.task)):
            raise UsageError(f"This model has no field {name!r:.60}.{suggest(name, [*of_backbone, *of_head])}")
        log.warning(f"{name} is a field of another head, and does nothing in this one.")
    shared = {name for name, default in _defaults(kind).items() if _defaults(type(base)).get(name, ...) == default}
    values = {name: value for name, value in vars(base).items() if name in shared}
    values |= {of_head[name]: value for name, value in given.items() if name in of_head}
    values["backbone"] = base.backbone.with_fields({name: given[name] for name in given.keys() & of_backbone})
    return from_fields(kind, values)


def _defaults(kind: type[DenseConfig]) -> dict[str, Any]:
    """Of every field."""
    return {field.name: field.default for field in dataclasses.fields(kind)}
