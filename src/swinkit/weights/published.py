"""What the config files of transformers and timm say about the weights beside them."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from swinkit._errors import UsageError
from swinkit.models import Preprocessing
from swinkit.weights import sources
from swinkit.weights.checkpoint import Unusable
from swinkit.weights.values import each, make, typed

logger = logging.getLogger("swinkit")


@dataclass(frozen=True)
class Published:
    """Everything is optional: a bare checkpoint comes with none of it."""

    fields: dict[str, Any] = field(default_factory=dict)  # of our config
    window: tuple[int, ...] | None = None  # V2's: one number or one a stage, before it is cut to each stage's map
    preprocessing: Preprocessing | None = None
    labels: tuple[str, ...] | None = None
    label_ids: tuple[str, ...] | None = None
    multi_label: bool = False


def read(record: dict[str, Any], folder: sources.Folder) -> Published:
    with reading_config():
        if "architecture" in record:
            return _timm(record)
        if "model_type" in record:
            return _transformers(record, folder)
    logger.warning("Passed over config.json, which is not from swinkit, transformers or timm.")
    return Published()


@contextmanager
def reading_config() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise Unusable(f"its config is not valid. {error}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Unusable(f"its config is not as transformers or timm writes it ({error!r:.100}).") from error


# Our config's fields by their names. Writing uses the same tables.
TRANSFORMERS_SWIN = {"width": "embed_dim", "depths": "depths", "heads": "num_heads", "qkv_bias": "qkv_bias"}
TRANSFORMERS_VIT = {
    "width": "hidden_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
    "qkv_bias": "qkv_bias",
    "norm_eps": "layer_norm_eps",
}
TIMM = {"width": "embed_dim", "depth": "depth", "depths": "depths", "heads": "num_heads", "qkv_bias": "qkv_bias"}
RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Pillow's numbers


def _transformers(record: dict[str, Any], folder: sources.Folder) -> Published:
    kind = record["model_type"]
    if kind not in ("swin", "swinv2", "vit", "deit"):
        raise Unusable(
            f"it is a {kind!r:.60} model. Of transformers' models, swinkit reads swin, swinv2, vit, deit and upernet."
        )
    swin = kind.startswith("swin")
    _require(record, "hidden_act", "gelu")
    names = TRANSFORMERS_SWIN if swin else TRANSFORMERS_VIT
    fields = {ours: record[theirs] for ours, theirs in names.items() if theirs in record}
    fields["image_size"] = each("image_size", record.get("image_size", 224), 2)
    if swin:
        _require(record, "layer_norm_eps", 1e-5)  # it would reach only some of the norms
        fields["position"] = "both" if record.get("use_absolute_embeddings") else "relative"
        fields["patch_norm"] = True
    else:
        fields.setdefault("heads", 12)

    labels = None
    if any("Classification" in name for name in record.get("architectures") or ()):
        fields["num_classes"], labels = classes(record)
    window = None
    if kind == "swinv2":
        window = each("window_size", record.get("window_size", 7), 1)
        fields["pretrained_window"] = _pretrained_window(record)
    path = folder("preprocessor_config.json")
    preprocessing = processor(sources.read_json(path), kind, record.get("num_channels", 3)) if path else None
    multi_label = record.get("problem_type") == "multi_label_classification"
    return Published(fields, window, preprocessing, labels, multi_label=multi_label)


def classes(record: dict[str, Any]) -> tuple[int, tuple[str, ...] | None]:
    """How many a config of transformers has, and their names unless those are its placeholders."""
    id2label = {int(index): str(name) for index, name in (record.get("id2label") or {}).items()}
    named = any(name != f"LABEL_{index}" for index, name in id2label.items())
    return len(id2label) or record.get("num_labels", 2), _in_order(id2label) if named else None


def _in_order(id2label: dict[int, str]) -> tuple[str, ...]:
    """The name of each row of the head, where the ids may have gaps."""
    rows, ids = range(len(id2label)), sorted(id2label)
    if len(rows) == 21841:  # Swin's 22K ids are Google's, whose last two classes have the rows of its two empty ones
        moved = (index for index in ids if index not in rows)
        ids = [row if row in id2label else next(moved) for row in rows]
    elif ids != list(rows):
        logger.warning(f"The ids in its id2label are not 0 to {rows[-1]}. Took the names in the order of their ids.")
    return tuple(id2label[index] for index in ids)


def processor(record: dict[str, Any], model_type: str, channels: int) -> Preprocessing:
    """The defaults are those of ViT's image processor, which Swin shares, and of DeiT's."""
    kind = record.get("image_processor_type") or record.get("feature_extractor_type") or model_type
    deit = kind.lower().startswith("deit")
    size = record.get("size") or (256 if deit else 224)
    short = size.get("shortest_edge") if isinstance(size, dict) else None
    resized = crop = _pair(short or size)
    if kind.startswith("ConvNext"):  # it crops by a fraction, and squashes from 384 px
        short = int(crop[0] / (record.get("crop_pct") or 0.875)) if crop[0] < 384 else None
    elif record.get("do_center_crop", deit):
        crop = _pair(record.get("crop_size") or 224)
    if not short and crop != resized:
        short = min(resized)
        logger.warning(f"Its image processor squashes to {resized} before the crop; swinkit keeps the aspect ratio.")

    def statistic(name: str, neutral: float) -> list[float]:
        """Of values from 0 to 1, whatever the processor's own scale."""
        scale = 255 * (record.get("rescale_factor", 1 / 255) if record.get("do_rescale", True) is not False else 1)
        value = record.get(name, 0.5) if record.get("do_normalize", True) else neutral
        numbers = typed(name, value if isinstance(value, list) else [value], tuple[float, ...])
        return [number / scale for number in _per_channel(numbers, channels)]

    fields = {"size": crop, "resize": short, "mean": statistic("image_mean", 0), "std": statistic("image_std", 1)}
    return make(Preprocessing, fields | {"interpolation": RESAMPLING[record.get("resample", 3 if deit else 2)]})


def _pair(size: Any) -> tuple[int, ...]:
    return each("size", (size["height"], size["width"]) if isinstance(size, dict) else size, 2)


def _per_channel(numbers: tuple[float, ...], channels: int) -> tuple[float, ...]:
    """People change a model's channels and leave three values in its preprocessing."""
    if len(numbers) == channels:
        return numbers
    if len(set(numbers)) > 1:
        logger.warning(f"Its preprocessing has {numbers} for {channels} channels; took the average for each.")
    return (sum(numbers) / len(numbers),) * min(channels, 2**16)


_TIMM_NAME = re.compile(
    r"swin_\w+|swinv2_[a-z]+_window(?:(?P<pretrained>\d+)to)?(?P<window>\d+)_\w+"
    r"|(?:vit|deit)_(?P<scale>tiny|small|base|large|huge|giant|gigantic)(?:_distilled)?_patch\d+_\d+(?:_miil)?"
)
_TIMM_HEADS = {"tiny": 3, "small": 6, "base": 12}  # 16 above these


def _timm(record: dict[str, Any]) -> Published:
    match = _TIMM_NAME.fullmatch(record["architecture"])
    if not match:
        raise Unusable(f"timm's {record['architecture']!r:.60} is not a plain Swin, SwinV2, ViT or DeiT.")
    args, data = record.get("model_args") or {}, record.get("pretrained_cfg") or record
    _require(record | args, "global_pool", "token" if match["scale"] else "avg")
    for name in ("act_layer", "norm_layer", "head_dim", "no_embed_class", "pool_include_prefix"):
        _require(args, name, None)
    fields = {ours: args[theirs] for ours, theirs in TIMM.items() if theirs in args}
    channels, *size = data.get("input_size", (3, 224, 224))
    channels = args.get("in_chans", channels)
    size = list(each("img_size", args.get("img_size", size), 2))
    fields |= {"image_size": size, "num_classes": record.get("num_classes", data.get("num_classes", 1000))}
    window = None
    if match["scale"]:
        fields.setdefault("heads", _TIMM_HEADS.get(match["scale"], 16))
    else:
        fields["keep_shift"] = bool(args.get("always_partition"))
    if match["window"]:
        window = each("window_size", args.get("window_size", int(match["window"])), 1)
        default = (12, 12, 12, 6) if match["pretrained"] else None
        fields["pretrained_window"] = _pretrained_window({"pretrained_window_sizes": default} | args)

    crop, mode = data.get("crop_pct") or 0.875, data.get("crop_mode") or "center"
    if mode != "center" and (mode, crop) != ("squash", 1):
        logger.warning(f"swinkit takes a centre crop in place of timm's crop_mode {mode!r:.20}.")
    preprocessing = {
        "size": size,
        "resize": None if (mode, crop) == ("squash", 1) else math.floor(min(size) / crop),
        "interpolation": data.get("interpolation", "bicubic"),
        **{
            name: _per_channel(tuple(data.get(name, getattr(Preprocessing, name))), channels)
            for name in ("mean", "std")
        },
    }
    names = record.get("label_names") or data.get("label_names")
    if isinstance(names, dict):
        names = [names.get(str(index), index) for index in range(1 + max(map(int, names)))[: fields["num_classes"]]]
    labels, label_ids = tuple(map(str, names)) if names else None, None
    if labels and (descriptions := record.get("label_descriptions") or data.get("label_descriptions")):
        labels, label_ids = tuple(str(descriptions.get(name, name)) for name in labels), labels
    return Published(fields, window, make(Preprocessing, preprocessing), labels, label_ids)


def _pretrained_window(record: dict[str, Any]) -> tuple[int, ...] | None:
    sizes = typed("pretrained_window_sizes", record.get("pretrained_window_sizes"), tuple[int, ...] | None)
    return sizes if sizes and any(sizes) else None


def _require(record: dict[str, Any], name: str, value: Any) -> None:
    if (record.get(name, value) or None) != value:
        raise Unusable(f"its config has {name} {record[name]!r:.60}, which swinkit's models cannot reproduce.")
