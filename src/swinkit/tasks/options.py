"""Every option of a training run, declared once for Python, the flags and the config file. Imports no torch.

Users give flat keywords, which are a `FlatOptions`. Once the defaults are filled in, those become a `TrainOptions`,
whose typed groups the loop and the tasks read. A field with no default here gets one that depends on the run.
"""

import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields
from itertools import groupby, starmap
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple, Self

import tomli_w
from pydantic import AfterValidator, BeforeValidator, Field

from swinkit._errors import UsageError, suggest
from swinkit._validation import Rate, validate
from swinkit.data.options import DataOptions

_OTHER_NAMES = {"learning_rate": "lr", "img_size": "size", "image_size": "size", "imgsz": "size", "amp": "precision"}


def _must_be(expected: str, test: Callable[[Any], bool]) -> AfterValidator:
    def check(value: Any) -> Any:
        if not test(value):
            raise ValueError(expected)
        return value

    return AfterValidator(check)


def _class_weights(value: Any) -> str | dict[str, float]:
    if str(value).lower() in ("none", "balanced"):
        return value.lower()
    try:
        pairs = value.items() if isinstance(value, Mapping) else [pair.rsplit("=", 1) for pair in value.split(",")]
        weights = {str(name).strip(): float(weight) for name, weight in pairs}
    except (AttributeError, TypeError, ValueError):
        weights = {}
    if not weights or not all(0 < weight <= 1e9 for weight in weights.values()):
        raise ValueError("none, balanced, or weights above 0 and up to 1e9 by class name, as in cat=2,dog=0.5")
    return weights


_LOWER_CASE = BeforeValidator(lambda value: str(value).lower())
_WHOLE_FLOAT = BeforeValidator(lambda value: int(value) if isinstance(value, float) and value.is_integer() else value)
_ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, tuple) else (value,))

Name = Annotated[str, _LOWER_CASE]
Count = Annotated[int, Field(ge=1, le=10**9), _WHOLE_FLOAT]
CountOrZero = Annotated[int, Field(ge=0, le=10**9), _WHOLE_FLOAT]
Side = Annotated[int, Field(ge=1, le=16_384), _WHOLE_FLOAT]  # of an image or a layer, as the models limit them
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Alpha = Annotated[NonNegative, _must_be("0, or at least 1e-6", lambda alpha: not 0 < alpha < 1e-6)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Several = Annotated[int, Field(ge=2, le=10**9), _WHOLE_FLOAT]
Counts = Annotated[tuple[Count, ...], Field(min_length=1), _ONE_OR_MORE]
Size = Annotated[
    tuple[Side, Side],
    BeforeValidator(lambda sides: sides * 2 if len(sides) == 1 else sides),
    _ONE_OR_MORE,
]
Windows = Annotated[
    tuple[Annotated[int, Field(ge=1, le=256), _WHOLE_FLOAT], ...],
    Field(min_length=1),
    _ONE_OR_MORE,
    AfterValidator(lambda sides: sides if len(sides) > 1 else sides[0]),
]
Range = Annotated[tuple[float, float], _must_be("two numbers, the lower first", lambda pair: pair[0] < pair[1])]
Scales = Annotated[
    tuple[float, float],
    _must_be("two factors from 0.1 to 10, the lower first", lambda pair: 0.1 <= pair[0] <= pair[1] <= 10),
]
ModelSource = Annotated[
    Any,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
    _must_be(
        "a preset, a Hub id, a path or a model", lambda value: isinstance(value, str) or hasattr(value, "state_dict")
    ),
]
ClassWeights = Annotated[str | dict[str, float], BeforeValidator(_class_weights)]


# In each group, `title` heads its part of `--help` and config.toml, and each type hint ends with its help text.


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    title = "Model"

    task: Annotated[Name, "What to learn. Default: read from the data's layout."]
    model: Annotated[ModelSource, "A preset, a Hub id, a saved model, a run folder or a checkpoint."] = "swin_t"
    scratch: Annotated[bool, "Take the architecture only, and start from fresh weights."] = False
    head: Annotated[Name | None, "The kind of detector, such as rcnn, cascade or atss."] = None
    head_width: Annotated[Side | None, "Channels in the head's feature maps."] = None
    size: Annotated[
        Size, "A classifier's input, a segmenter's crop, or the sides that a detector's images are fitted to."
    ]
    resize: Annotated[CountOrZero | None, "The short side that images are scaled to; 0 keeps their own resolution."] = (
        None
    )
    window: Annotated[Windows | None, "A new window for every stage, or for each."] = None
    range: Annotated[Range | None, "The stored values that become black and white."] = None
    bands: Annotated[Counts | None, "The bands to use, counted from 1, as in 4,3,2. Saved in the model."] = None


@dataclass(frozen=True, kw_only=True)
class Tuning:
    title = "Fine-tuning"

    tune: Annotated[Literal["all", "head", "biases"], _LOWER_CASE, "What learns. The head always does."] = "all"
    freeze: Annotated[CountOrZero, "Early stages that do not learn. A ViT's stage is a quarter of its blocks."] = 0
    head_lr: Annotated[Positive, "The head's peak learning rate."]
    head_weight_decay: Annotated[NonNegative, "The head's weight decay."]
    layer_decay: Annotated[Share, "Each block's learning rate over that of the next."] = 1.0


OptimizerName = Annotated[Literal["adamw", "muon"], _LOWER_CASE]
ScheduleName = Annotated[Literal["cosine", "linear", "steps", "restarts", "plateau"], _LOWER_CASE]


@dataclass(frozen=True, kw_only=True)
class Optimization:
    title = "Optimiser and schedule"

    epochs: Annotated[Count, "Passes over the training images."]
    batch_size: Annotated[Count, "Images at a time, in each process."]
    accumulate: Annotated[Count, "Batches whose gradients add up to one step."] = 1
    optimizer: Annotated[OptimizerName, "Muon takes the backbone's matrices, and leaves the rest to AdamW."] = "adamw"
    lr: Annotated[Positive, "The backbone's peak learning rate."]
    bias_table_lr: Annotated[Positive | None, "The peak learning rate of a Swin V1's position bias tables."] = None
    lr_batch: Annotated[Count | None, "The total batch that the rates are meant for: scale them linearly."] = None
    weight_decay: Annotated[NonNegative, "The backbone's weight decay."] = 0.05
    schedule: Annotated[ScheduleName, "How the rate falls after the warm-up."] = "cosine"
    warmup_epochs: Annotated[NonNegative, Field(le=10**9), "Epochs over which the rate rises to its peak."]
    step_epochs: Annotated[Counts | None, "The epochs after which steps cuts the rate tenfold."] = None
    restart_epochs: Annotated[Count | None, "Epochs between restarts."] = None
    plateau_epochs: Annotated[Count | None, "Epochs with no gain after which plateau halves the rate."] = None
    clip: Annotated[NonNegative, "The largest gradient norm; 0 for no clipping."] = 5.0

    def total_batch(self, processes: int) -> int:
        return self.batch_size * self.accumulate * processes


@dataclass(frozen=True, kw_only=True)
class Regularization:
    title = "Augmentation and regularisation"

    augment: Annotated[Literal["photo", "medical", "aerial", "none"], _LOWER_CASE, "The kind of images."] = "photo"
    crop_scale: Annotated[Share | None, "The least part of an image's area that a random crop keeps."] = None
    crop_padding: Annotated[
        CountOrZero | None, "Pad by this many pixels and crop back at random, as is usual for small images."
    ] = None
    scales: Annotated[Scales, "The least and the most that an image is enlarged by, at random."] = (1.0, 1.0)
    rand_augment: Annotated[NonNegative, Field(le=10), "RandAugment's magnitude, up to 10; 0 for none."] = 0.0
    mixup: Annotated[Alpha, "MixUp's alpha; 0 for none."] = 0.0
    cutmix: Annotated[Alpha, "CutMix's alpha; 0 for none."] = 0.0
    erasing: Annotated[NonNegative, Field(le=1), "The chance that noise replaces a part of an image."] = 0.0
    label_smoothing: Annotated[Rate, "The part of each target that is spread over all classes."] = 0.0
    drop_path: Annotated[Rate, "The chance of skipping the last block's branches."]
    ema: Annotated[Rate, "Evaluate and save an average of the weights with this decay; 0 for none."] = 0.0
    class_weights: Annotated[ClassWeights, "none, balanced, or as cat=2,dog=0.5."] = "none"
    dice: Annotated[NonNegative, "The weight of the Dice loss beside cross-entropy; 0 for none."] = 0.0


@dataclass(frozen=True, kw_only=True)
class Validation:
    title = "Validation"

    val_fraction: Annotated[Fraction | None, "The part held out where the data has no validation split."] = None
    folds: Annotated[Several | None, "Cross-validate: divide train and val into this many folds."] = None
    fold: Annotated[CountOrZero | None, "The fold to hold out, counted from 0 or from 1."] = None
    metric: Annotated[Name, "The validation figure that decides on the best epoch, such as top1 or loss."]
    patience: Annotated[CountOrZero, "Stop after this many epochs with no gain in the metric; 0 for never."] = 0


@dataclass(frozen=True, kw_only=True)
class Distillation:
    title = "Distillation"

    teacher: Annotated[ModelSource, "A model with the data's classes, for this one to imitate."] = None
    distill: Annotated[
        Literal["soft", "hard"] | None, _LOWER_CASE, "Imitate the teacher's scores, or its decisions as DeiT does."
    ] = None
    distill_weight: Annotated[Share | None, "The teacher's share of the loss."] = None
    temperature: Annotated[Positive | None, "Softens both models' scores in soft distillation."] = None


@dataclass(frozen=True, kw_only=True)
class Machine:
    title = "Machine and logs"

    seed: Annotated[
        int,
        Field(ge=0, lt=2**63),
        _WHOLE_FLOAT,
        "Decides the split, the fresh weights, the order and the augmentation.",
    ] = 0
    device: Annotated[Name, "cpu, cuda, cuda:1, mps... Default: the best at hand."]
    precision: Annotated[Literal["fp32", "bf16", "fp16"], _LOWER_CASE, "The arithmetic. Weights stay fp32."]
    workers: Annotated[
        int, Field(ge=0, le=256), _WHOLE_FLOAT, "Processes that read images; 0 reads them in the main one."
    ]
    checkpointing: Annotated[bool, "Recompute activations in the backward pass: slower, in far less memory."] = False
    save_minutes: Annotated[NonNegative, "Minutes between saves of the state within an epoch."] = 5.0
    tensorboard: Annotated[bool, "Also log to RUN/tensorboard."] = False


@dataclass(frozen=True)
class TrainOptions:
    """A run's options, with every default resolved. Those that are None do not apply to the run."""

    data: DataOptions
    network: ModelOptions
    tuning: Tuning
    optimization: Optimization
    regularization: Regularization
    validation: Validation
    distillation: Distillation
    machine: Machine


class Option(NamedTuple):
    title: str  # of its group
    hint: Any
    help: str


_GROUPS: list[Any] = [group.type for group in fields(TrainOptions)]
_FIELDS: list[Any] = [(group, field) for group in _GROUPS for field in fields(group)]
OPTIONS = {field.name: Option(group.title, field.type, field.type.__metadata__[-1]) for group, field in _FIELDS}
FIXED_DEFAULTS = {field.name: field.default for _, field in _FIELDS if field.default is not MISSING}


class FlatOptions(SimpleNamespace):
    """The options by their public names, while defaults are being filled in. One that is still unset is None."""

    def __init__(self, **values: Any) -> None:
        super().__init__(**dict.fromkeys(OPTIONS) | values)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate what a user wrote."""
        return cls(**{name: parse_option(name, value) for name, value in values.items()})

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def replace(self, **values: Any) -> Self:
        return type(self)(**vars(self) | values)

    def with_defaults(self, **defaults: Any) -> Self:
        """These options, with `defaults` for those that are unset."""
        return type(self)(**defaults | self.given())

    def grouped(self) -> TrainOptions:
        """Every option that has no fixed default must be set by now."""
        values = FIXED_DEFAULTS | self.given()
        return TrainOptions(
            *(group(**{field.name: values[field.name] for field in fields(group)}) for group in _GROUPS)
        )

    def to_toml(self) -> str:
        """A config file that repeats these options, with a paragraph for each group."""
        paragraphs = [
            "\n".join([f"# {title}", *starmap(_toml_line, options), ""])
            for title, options in groupby(self.given().items(), lambda option: OPTIONS[option[0]].title)
        ]
        return "\n".join(paragraphs)


def parse_option(name: str, value: Any) -> Any:
    """One option's value, validated and in its canonical form. None stays None."""
    if name not in OPTIONS:
        raise UsageError(f"There is no training option {name!r}.{suggest(_OTHER_NAMES.get(name, name), OPTIONS)}")
    return None if value is None else validate(name, value, OPTIONS[name].hint)


def read_config(path: str | os.PathLike[str]) -> FlatOptions:
    try:
        values = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        named = {key.lower().replace("-", "_"): value for key, value in values.items()}
        if len(named) < len(values):
            raise UsageError("An option is set twice, in two spellings.")
        return FlatOptions.parse(named)
    except OSError as error:
        raise UsageError(f"Could not read {path}: {error.strerror}.") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f'{path} is not UTF-8 TOML, with lines such as augment = "photo": {error}.') from error
    except RecursionError:
        raise UsageError(f"{path} nests its values too deeply.") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error


def _toml_line(name: str, value: Any) -> str:
    """tomli-w gives a list a line for each item, and a dict a table that would swallow the options after it."""
    if isinstance(value, dict):
        return f"{name} = {{ {', '.join(starmap(_toml_line, value.items()))} }}"
    if hasattr(value, "state_dict"):
        value = "(a model passed in Python)"
    return tomli_w.dumps({name: value}, indent=0).replace(",\n]", "]").replace(",\n", ", ").replace("\n", "")
