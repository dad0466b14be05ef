"""Every option of a training run, once: as a Python keyword, a flag and a key of a config file. Imports no torch."""
# ruff: noqa: RUF009  (the calls below return fields)

import json
import math
import numbers
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from types import NoneType
from typing import Any, Literal, Self, get_args, get_origin

from swinkit._errors import UsageError, suggest

Limit = tuple[str, Callable[[float], bool]]
_POSITIVE: Limit = ("above 0", lambda x: x > 0)
_NOT_NEGATIVE: Limit = ("0 or more", lambda x: x >= 0)
_BELOW_ONE: Limit = ("at least 0 and below 1", lambda x: 0 <= x < 1)
_UP_TO_ONE: Limit = ("above 0 and at most 1", lambda x: 0 < x <= 1)
_PART: Limit = ("above 0 and below 1", lambda x: 0 < x < 1)
_CHANCE: Limit = ("from 0 to 1", lambda x: 0 <= x <= 1)
_MAGNITUDE: Limit = ("from 0 to 10", lambda x: 0 <= x <= 10)
_SEED: Limit = ("from 0 to 2**63 - 1", lambda x: 0 <= x < 2**63)

_CLASSIFY, _SEGMENT, _DETECT = ("classify",), ("segment",), ("detect",)
_DENSE = _SEGMENT + _DETECT

_OTHER_NAMES = {"learning_rate": "lr", "img_size": "size", "image_size": "size", "imgsz": "size", "amp": "precision"}


def _sizes(value: Any) -> tuple[int, ...]:
    sizes = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not sizes or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError("a whole number above 0, or a list of them")
    return sizes


def _size(value: Any) -> tuple[int, int]:
    sizes = _sizes(value)
    if len(sizes) > 2:
        raise ValueError("one side, or height and width")
    return sizes[0], sizes[-1]


def _window(value: Any) -> int | tuple[int, ...]:
    sizes = _sizes(value)
    return sizes if len(sizes) > 1 else sizes[0]


def _range(value: Any) -> tuple[float, float]:
    if not (
        isinstance(value, list | tuple) and len(value) == 2 and all(map(_is_number, value)) and value[0] < value[1]
    ):
        raise ValueError("two numbers, the lower first")
    return float(value[0]), float(value[1])


def _scales(value: Any) -> tuple[float, float]:
    is_pair = isinstance(value, list | tuple) and len(value) == 2 and all(map(_is_number, value))
    if not (is_pair and 0.1 <= value[0] <= value[1] <= 10):
        raise ValueError("two factors from 0.1 to 10, the lower first")
    return float(value[0]), float(value[1])


def _mask_value(value: Any) -> int | str:
    """A whole number, or a colour in lower case."""
    text = str(value).strip().lower()
    if not re.fullmatch(r"-?[0-9]{1,10}|#[0-9a-f]{6}", text):
        raise ValueError("a whole number, or a colour as #rrggbb")
    return text if text.startswith("#") else int(text)


def checked(name: str, value: Any) -> Any:
    """An option of training, where another verb takes it too."""
    return getattr(TrainOptions.parse({name: value}), name)


def _source(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if not hasattr(value, "state_dict"):
        raise ValueError("a preset, a Hub id, a path or a model")
    return value


def _class_weights(value: Any) -> str | dict[str, float]:
    if str(value).lower() in ("none", "balanced"):
        return value.lower()
    try:
        pairs = value.items() if isinstance(value, Mapping) else [pair.rsplit("=", 1) for pair in value.split(",")]
        weights = {str(name).strip(): float(weight) for name, weight in pairs}
    except (AttributeError, TypeError, ValueError):
        weights = {}
    if not weights or not all(0 < weight < math.inf for weight in weights.values()):
        raise ValueError("none, balanced, or weights above 0 by class name, as in cat=2,dog=0.5")
    return weights


def _panel(title: str) -> Callable[..., Any]:
    def option(
        help: str, limit: Limit | None = None, parse: Callable[[Any], Any] | None = None, only: tuple[str, ...] = ()
    ) -> Any:
        metadata = {"panel": title, "help": help, "limit": limit, "parse": parse, "only": only}
        return field(default=None, metadata=metadata)

    return option


_model, _tuning, _optimising = _panel("Model"), _panel("Fine-tuning"), _panel("Optimiser and schedule")
_regularising, _selecting = _panel("Augmentation and regularisation"), _panel("Validation")
_distilling, _running = _panel("Distillation"), _panel("Machine and logs")


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """None leaves an option to its default, which depends on the model, the data and the device.

    The types are those of a resolved run. Those that admit None may stay unset.
    """

    task: Literal["classify", "segment", "detect"] = _model("What to learn. Default: read from the data's layout.")
    model: Any = _model("A preset, a Hub id, a saved model, a run folder or a checkpoint.", parse=_source)
    scratch: bool = _model("Take the architecture only, and start from fresh weights.")
    head: Literal["rcnn", "cascade", "atss"] | None = _model("The kind of detector.", only=_DETECT)
    head_width: int | None = _model("Channels in the head's feature maps.", _POSITIVE, only=_DENSE)
    size: tuple[int, int] = _model(
        "A classifier's input, a segmenter's crop, or the sides that a detector's images are fitted to.", parse=_size
    )
    resize: int | None = _model(
        "The short side that images are scaled to; 0 keeps their own resolution.", _NOT_NEGATIVE, only=_SEGMENT
    )
    window: int | tuple[int, ...] | None = _model("A new window for every stage, or for each.", parse=_window)
    range: tuple[float, float] | None = _model("The stored values that become black and white.", parse=_range)

    tune: Literal["all", "head", "biases"] = _tuning("What learns. The head always does.")
    freeze: int = _tuning("Early stages that do not learn. A ViT's stage is a quarter of its blocks.", _NOT_NEGATIVE)
    head_lr: float = _tuning("The head's peak rate.", _POSITIVE)
    head_weight_decay: float = _tuning("The head's weight decay.", _NOT_NEGATIVE)
    layer_decay: float = _tuning("Each block's rate over that of the next.", _UP_TO_ONE)

    epochs: int = _optimising("Passes over the training images.", _POSITIVE)
    batch_size: int = _optimising("Images at a time, in each process.", _POSITIVE)
    accumulate: int = _optimising("Batches whose gradients add up to one step.", _POSITIVE)
    optimizer: Literal["adamw", "muon"] = _optimising(
        "Muon takes the backbone's matrices, and leaves the rest to AdamW."
    )
    lr: float = _optimising("The backbone's peak rate.", _POSITIVE)
    bias_table_lr: float | None = _optimising("The peak rate of a Swin V1's position bias tables.", _POSITIVE)
    lr_batch: int | None = _optimising("The total batch that the rates are meant for: scale them linearly.", _POSITIVE)
    weight_decay: float = _optimising("The backbone's weight decay.", _NOT_NEGATIVE)
    schedule: Literal["cosine", "linear", "steps", "restarts", "plateau"] = _optimising(
        "How the rate falls after the warm-up."
    )
    warmup_epochs: float = _optimising("Epochs over which the rate rises to its peak.", _NOT_NEGATIVE)
    step_epochs: tuple[int, ...] | None = _optimising(
        "The epochs after which steps cuts the rate tenfold.", parse=_sizes
    )
    restart_epochs: int | None = _optimising("Epochs between restarts.", _POSITIVE)
    plateau_epochs: int | None = _optimising("Epochs with no gain after which plateau halves the rate.", _POSITIVE)
    clip: float = _optimising("The largest gradient norm; 0 for no clipping.", _NOT_NEGATIVE)

    augment: Literal["photo", "medical", "aerial", "none"] = _regularising("The kind of images.")
    crop_scale: float | None = _regularising(
        "The least part of an image's area that a random crop keeps.", _UP_TO_ONE, only=_CLASSIFY + _DETECT
    )
    crop_padding: int | None = _regularising(
        "Pad by this many pixels and crop back at random, as is usual for small images.", _NOT_NEGATIVE, only=_CLASSIFY
    )
    scales: tuple[float, float] | None = _regularising(
        "The least and the most that an image is enlarged by, at random.", parse=_scales, only=_DENSE
    )
    rand_augment: float = _regularising("RandAugment's magnitude, up to 10; 0 for none.", _MAGNITUDE)
    mixup: float = _regularising("MixUp's alpha; 0 for none.", _NOT_NEGATIVE, only=_CLASSIFY)
    cutmix: float = _regularising("CutMix's alpha; 0 for none.", _NOT_NEGATIVE, only=_CLASSIFY)
    erasing: float = _regularising("The chance that noise replaces a part of an image.", _CHANCE, only=_CLASSIFY)
    label_smoothing: float = _regularising(
        "The part of each target that is spread over all classes.", _BELOW_ONE, only=_CLASSIFY + _SEGMENT
    )
    drop_path: float = _regularising("The chance of skipping the last block's branches.", _BELOW_ONE)
    ema: float = _regularising("Evaluate and save an average of the weights with this decay; 0 for none.", _BELOW_ONE)
    class_weights: str | dict[str, float] = _regularising(
        "none, balanced, or as cat=2,dog=0.5.", parse=_class_weights, only=_CLASSIFY + _SEGMENT
    )
    dice: float | None = _regularising(
        "The weight of the Dice loss beside cross-entropy; 0 for none.", _NOT_NEGATIVE, only=_SEGMENT
    )
    ignore_index: int | str | None = _regularising(
        "The mask value, or colour as #rrggbb, of unlabelled pixels.", parse=_mask_value, only=_SEGMENT
    )

    val_fraction: float = _selecting("The part held out where the data has no validation split.", _PART)
    metric: str = _selecting("The validation figure that picks the best epoch, such as top1 or loss.")
    patience: int = _selecting("Stop after this many epochs with no gain in the metric; 0 for never.", _NOT_NEGATIVE)

    teacher: Any | None = _distilling(
        "A model with the data's classes, for this one to imitate.", parse=_source, only=_CLASSIFY
    )
    distill: Literal["soft", "hard"] | None = _distilling(
        "Imitate the teacher's scores, or its decisions as DeiT does."
    )
    distill_weight: float | None = _distilling("The teacher's share of the loss.", _UP_TO_ONE)
    temperature: float | None = _distilling("Softens both models' scores in soft distillation.", _POSITIVE)

    seed: int = _running("Decides the split, the fresh weights, the order and the augmentation.", _SEED)
    device: str = _running("cpu, cuda, cuda:1, mps... Default: the best at hand.")
    precision: Literal["fp32", "bf16", "fp16"] = _running("The arithmetic. Weights stay fp32.")
    workers: int = _running("Processes that read images; 0 reads them in the main one.", _NOT_NEGATIVE)
    checkpointing: bool = _running("Recompute activations in the backward pass: slower, in far less memory.")
    save_minutes: float = _running("Minutes between saves of the state within an epoch.", _NOT_NEGATIVE)
    tensorboard: bool = _running("Also log to RUN/tensorboard.")

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Options from what a user wrote, each checked and brought to one form."""
        known = {option.name: option for option in fields(cls)}
        for name in values:
            if name not in known:
                hint = suggest(_OTHER_NAMES.get(name, name), known)
                raise UsageError(f"There is no training option {name!r}.{hint}")
        return cls(**{name: _checked(known[name], value) for name, value in values.items() if value is not None})

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def with_defaults(self, **defaults: Any) -> Self:
        """These options, with `defaults` for those that are unset."""
        return replace(self, **(defaults | self.given()))

    def check_task(self) -> None:
        for option in fields(self):
            tasks = option.metadata["only"]
            if tasks and self.task not in tasks and getattr(self, option.name) is not None:
                raise UsageError(f"{option.name} is for --task {' or '.join(tasks)}, and this run is to {self.task}.")

    def total_batch(self, processes: int) -> int:
        return self.batch_size * self.accumulate * processes

    def to_toml(self) -> str:
        """A config file that repeats these options."""
        panels: dict[str, str] = {}
        for option in fields(self):
            value, panel = getattr(self, option.name), option.metadata["panel"]
            if value is not None:
                panels[panel] = panels.get(panel, f"# {panel}\n") + f"{option.name} = {_toml(value)}\n"
        return "\n".join(panels.values())


def read_config(path: str | os.PathLike[str]) -> TrainOptions:
    try:
        values = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        named = {key.lower().replace("-", "_"): value for key, value in values.items()}
        if len(named) < len(values):
            raise UsageError("An option is set twice, in two spellings.")
        return TrainOptions.parse(named)
    except OSError as error:
        raise UsageError(f"Could not read {path}: {error.strerror}.") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f'{path} is not UTF-8 TOML, with lines such as augment = "photo": {error}.') from error
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def value_type(option: Field[Any]) -> Any:
    """An option's type without its `| None`."""
    return get_args(option.type)[0] if NoneType in get_args(option.type) else option.type


def _checked(option: Field[Any], value: Any) -> Any:
    kind, limit, parse = value_type(option), option.metadata["limit"], option.metadata["parse"]
    try:
        if parse:
            return parse(value)
        if get_origin(kind) is Literal:
            if str(value).lower() not in get_args(kind):
                raise ValueError(f"one of {', '.join(get_args(kind))}")
            return value.lower()
        if kind is str:
            return str(value).lower()
        if kind is bool and not isinstance(value, bool):
            raise ValueError("true or false")
        if limit and not (_is_number(value) and kind(value) == value and limit[1](value)):
            raise ValueError(f"a {'whole ' if kind is int else ''}number, {limit[0]}")
        return kind(value)
    except ValueError as expected:
        raise UsageError(f"{option.name} must be {expected}, not {value!r}.") from None


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_toml(key)} = {_toml(item)}" for key, item in value.items()) + " }"
    if not isinstance(value, str | int | float | tuple):
        value = "(a model passed in Python)"
    # TOML writes strings, numbers, booleans and lists as JSON does, but for one control character.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
