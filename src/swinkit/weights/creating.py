"""`swinkit.create`: a preset with fresh weights, and with any fields changed."""

from dataclasses import replace
from typing import Any

from swinkit._errors import UsageError, suggest
from swinkit.data.preprocess import adjust
from swinkit.models import DenseConfig, Network
from swinkit.models.validation import from_fields, to_tuple
from swinkit.weights.adapt import with_normalisation
from swinkit.weights.presets import PRESETS, Preset, is_preset, suggest_preset


def create(preset: str, **fields: Any) -> Network:
    """A preset's architecture with fresh weights, in training mode.

    `fields` are those of `SwinConfig` or `ViTConfig`, and `size`, `mean` and `std` as in `load`.

    A segmenter or a detector also takes its head's fields, and a classifier's preset as `backbone`. A name that a
    backbone has too means the backbone's, so the head's `width` is `head_width`.
    """
    base = _preset(preset)
    fields = {name: value for name, value in fields.items() if value is not None}
    if isinstance(base.config, DenseConfig) and "backbone" in fields:
        base = _on_backbone(base, fields.pop("backbone"))
    mean, std = fields.pop("mean", None), fields.pop("std", None)
    size = fields.pop("size", fields.get("image_size"))
    if size is not None:
        fields["image_size"] = to_tuple("size", size, 2)
    usual = base.config
    config = _with_dense_fields(usual, fields) if isinstance(usual, DenseConfig) else usual.with_fields(fields)
    preprocessing = adjust(base.preprocessing.for_new_channels(config.in_channels), size=config.image_size)
    preprocessing = with_normalisation(preprocessing, mean, std)
    preprocessing.check(config.in_channels)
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
    assert isinstance(dense.config, DenseConfig)
    if isinstance(other.config, DenseConfig):
        raise UsageError(f"backbone takes a classifier's preset, such as swin_t or vit_b16, not {name}.")
    backbone = replace(other.config.for_dense_preset(), image_size=dense.config.image_size)
    preprocessing = replace(dense.preprocessing, mean=other.preprocessing.mean, std=other.preprocessing.std)
    return dense._replace(config=replace(dense.config, backbone=backbone), preprocessing=preprocessing)


def _with_dense_fields(base: DenseConfig, fields: dict[str, Any]) -> DenseConfig:
    of_backbone = vars(base.backbone).keys() - {"num_classes"}
    of_head = {f"head_{name}" if name in of_backbone else name: name for name in vars(base)}
    for name in fields.keys() - of_backbone - of_head.keys():
        raise UsageError(f"This model has no field {name!r:.60}.{suggest(name, [*of_backbone, *of_head])}")
    given = {name: value for name, value in fields.items() if name in of_backbone}
    head = {of_head[name]: value for name, value in fields.items() if name in of_head}
    return from_fields(type(base), vars(base) | head | {"backbone": base.backbone.with_fields(given)})
