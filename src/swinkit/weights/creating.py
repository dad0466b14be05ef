"""`create`."""

from dataclasses import asdict, replace
from typing import Any

from swinkit._errors import UsageError, suggest
from swinkit.data.preprocess import adjust
from swinkit.models import Config, SwinConfig, build
from swinkit.models.network import DenseConfig, Network, as_backbone
from swinkit.weights import adapt, values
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
        fields["image_size"] = size = values.each("size", size, 2)
    usual = base.config
    config = _dense_design(usual, fields) if isinstance(usual, DenseConfig) else _design(usual, fields)
    values.check_limits(config)
    preprocessing = base.preprocessing
    if config.in_channels != 3:
        preprocessing = replace(preprocessing, mean=(0.5,) * config.in_channels, std=(0.5,) * config.in_channels)
    preprocessing = adapt.normalising(adjust(preprocessing, size=config.image_size), mean, std)
    values.check_preprocessing(preprocessing, config.in_channels)
    model = build(config)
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
    backbone = replace(as_backbone(other.config), image_size=dense.config.image_size)
    if isinstance(backbone, SwinConfig):
        backbone = replace(backbone, keep_shift=True)
    preprocessing = replace(dense.preprocessing, mean=other.preprocessing.mean, std=other.preprocessing.std)
    return dense._replace(config=replace(dense.config, backbone=backbone), preprocessing=preprocessing)


def _dense_design(base: DenseConfig, fields: dict[str, Any]) -> DenseConfig:
    of_backbone = vars(base.backbone).keys() - {"num_classes"}
    of_head = {f"head_{name}" if name in of_backbone else name: name for name in vars(base)}
    for name in fields.keys() - of_backbone - of_head.keys():
        raise UsageError(f"This model has no field {name!r:.60}.{suggest(name, [*of_backbone, *of_head])}")
    given = {name: value for name, value in fields.items() if name in of_backbone}
    if isinstance(base.backbone, SwinConfig) and "depths" in given:
        given.setdefault("output_norms", tuple(range(values.count_stages(given["depths"]))))
    head = {of_head[name]: value for name, value in fields.items() if name in of_head}
    return values.make(type(base), vars(base) | head | {"backbone": _design(base.backbone, given)})


def _design(base: Config, fields: dict[str, Any]) -> Config:
    if isinstance(base, SwinConfig):
        return _swin_design(base, fields, fields.get("image_size"))
    return values.make(type(base), asdict(base) | fields)


def _swin_design(base: SwinConfig, fields: dict[str, Any], size: tuple[int, int] | None) -> SwinConfig:
    """Fewer `depths` than the preset has stages keep its first heads and windows."""
    window, pretrained = fields.pop("window", None), fields.pop("pretrained_window", None)
    stages = values.count_stages(fields.get("depths", base.depths))
    if "heads" in fields and stages:
        fields["heads"] = values.each("heads", fields["heads"], stages)
    inherited = {"heads": base.heads[:stages], "window": (base.window + base.window[-1:] * stages)[:stages]}
    kept = base.pretrained_window if window is None and stages == len(base.depths) else None
    config = values.make(SwinConfig, asdict(base) | inherited | {"pretrained_window": kept} | fields)
    if window is not None:
        config = replace(config, window=adapt.fitted_windows(config, window, size))
    if pretrained is not None:
        config = replace(config, pretrained_window=adapt.pretrained_windows(config, pretrained))
    return config
