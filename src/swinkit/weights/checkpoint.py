"""A model as plain data: what every reader gives, every adaptation changes and every writer takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from swinkit._errors import SwinkitError, UsageError
from swinkit._validation import validate
from swinkit.models import Config, DenseConfig, Network, Preprocessing
from swinkit.models.image_record import ImageRecord
from swinkit.models.network import Palette, meta_model
from swinkit.optimizing import refuse_frozen

State = dict[str, Tensor]
BACKBONE = "backbone."  # the prefix of the backbone's keys in a segmenter or a detector


class Unusable(SwinkitError):
    """What is wrong with a checkpoint. `prefix_errors` adds which checkpoint that is."""


class UnsupportedHead(SwinkitError):
    """A file that does not open whole as it is. `keep_head` is the value of that override that keeps the most of it."""

    def __init__(self, message: str, problem: str = "", keep_head: bool = False) -> None:
        super().__init__(message)
        self.problem, self.keep_head = problem, keep_head


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    try:
        yield
    except Unusable as error:
        raise SwinkitError(f"{prefix}: {error}") from error.__cause__


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    state: State
    preprocessing: Preprocessing
    labels: tuple[str, ...] | None = None
    label_ids: tuple[str, ...] | None = None
    multi_label: bool = False
    source: Path | None = None  # the local folder or file that it was read from
    image_record: ImageRecord | None = None
    regresses: bool = False  # its linear head gives the numbers that `labels` names
    palette: Palette | None = None

    def __post_init__(self) -> None:
        self.preprocessing.check(self.config.in_channels)
        for name, names in (("labels", self.labels), ("label_ids", self.label_ids), ("colours", self.palette)):
            if names is not None and len(names) != self.config.num_classes:
                raise UsageError(f"There are {len(names)} {name} for a head of {self.config.num_classes} classes.")

    @property
    def task(self) -> str:
        return "regress" if self.regresses else self.config.task

    def to_model(self) -> Network:
        """The tensors are copied: a reader's may be views of a mapped file, or of each other."""
        model = meta_model(self.config)
        dtypes = {key: torch.float32 if t.is_floating_point() else t.dtype for key, t in model.state_dict().items()}
        copy: dict[str, Any] = {"memory_format": torch.contiguous_format, "copy": True}
        model.load_state_dict({key: tensor.to(dtypes[key], **copy) for key, tensor in self.state.items()}, assign=True)
        model.preprocessing, model.multi_label = self.preprocessing, self.multi_label
        model.labels, model.label_ids, model.source = self.labels, self.label_ids, self.source
        model.task, model.image_record, model.palette = self.task, self.image_record, self.palette
        return model.eval()

    def backbone(self) -> "Checkpoint":
        """A segmenter's or a detector's backbone, as a model of its own."""
        state = {key.removeprefix(BACKBONE): t for key, t in self.state.items() if key.startswith(BACKBONE)}
        return Checkpoint(self.config.backbone, state, self.preprocessing)

    def with_backbone(self, backbone: "Checkpoint") -> "Checkpoint":
        assert isinstance(self.config, DenseConfig)
        config = replace(self.config, backbone=backbone.config.backbone)
        state = self.state | {BACKBONE + key: tensor for key, tensor in backbone.state.items()}
        return replace(self, config=config, state=state, preprocessing=backbone.preprocessing)

    @staticmethod
    def from_model(wrapped: nn.Module) -> "Checkpoint":
        """Sees through compilation, data parallelism and PEFT, and follows a replaced first layer or linear head."""
        model = unwrap(wrapped)
        layers = {name.replace("._orig_mod", ""): layer for name, layer in model.named_modules()}
        state = {key.replace("._orig_mod", ""): tensor.detach().cpu() for key, tensor in model.state_dict().items()}
        config = _actual_config(model.config, layers)
        expected = meta_model(config)
        for name, layer in list(expected.named_modules())[1:]:
            found = layers.get(name)
            if not _is_same_layer(found, layer):
                raise Unusable(
                    f"its `{name}` was changed to a {type(found).__name__} that a config cannot describe. "
                    "Keep such a model with torch.save(model.state_dict(), ...)."
                )
        check_tensors(state, expected.state_dict())
        counts = model.config.num_classes, config.num_classes
        labels, label_ids = (names_of_head(names, *counts) for names in (model.labels, model.label_ids))
        checkpoint = Checkpoint(config, state, model.preprocessing, labels, label_ids, bool(model.multi_label))
        palette = validate("palette", model.palette, Palette | None)
        return replace(checkpoint, image_record=model.image_record, regresses=model.task == "regress", palette=palette)


def _actual_config(config: Config, layers: dict[str, nn.Module]) -> Config:
    """The config with the channels and classes of the model's present layers, which its user may have replaced."""
    if isinstance(config, DenseConfig):
        inner = {name.removeprefix(BACKBONE): layer for name, layer in layers.items() if name.startswith(BACKBONE)}
        return replace(config, backbone=_actual_config(config.backbone, inner).backbone)
    in_channels = getattr(layers.get(config.input_layer), "in_channels", config.in_channels)
    return replace(config, in_channels=in_channels, num_classes=getattr(layers.get("head"), "out_features", 0))


def _is_same_layer(found: nn.Module | None, expected: nn.Module) -> bool:
    """A batch norm's momentum, and whether it is shared between processes, matter only to training."""
    if isinstance(expected, nn.BatchNorm2d):
        return isinstance(found, nn.BatchNorm2d | nn.SyncBatchNorm) and found.eps == expected.eps
    return found is not None and type(found) is type(expected) and found.extra_repr() == expected.extra_repr()


def names_of_head(names: Iterable[object] | None, built_with: int, count: int) -> tuple[str, ...] | None:
    """A model's labels or ids, which its user may have set. None if they are for a head that has since been replaced.

    `built_with` is the number of classes in the model's config, and `count` that of its present head.
    """
    if names is None:
        return None
    if isinstance(names, Mapping | Set | str):
        raise UsageError(f"A model's labels are a list in the order of its classes, not a {type(names).__name__}.")
    texts = tuple(map(str, names))
    if len(texts) not in (count, built_with):
        raise UsageError(f"There are {len(texts)} labels for a head of {count} classes.")
    return texts if len(texts) == count else None


def unwrap(model: Any) -> Network:
    """The model inside torch.compile, data parallelism or PEFT."""
    while not isinstance(model, Network):
        refuse_frozen(model, "train, save, convert or describe it")
        inner = [getattr(model, "_modules", {}).get(name) for name in ("_orig_mod", "module")]
        if found := next((module for module in inner if module is not None), None):
            model = found
        elif hasattr(model, "merge_and_unload"):  # PEFT merges in place
            model = deepcopy(model).merge_and_unload()
        else:
            raise UsageError(f"This takes a model from swinkit.load or swinkit.create, not a {type(model).__name__}.")
    if model.is_exported:
        raise UsageError(
            f"{model.source} is an exported model, which only predict, embed and eval run. "
            "Give the model that it was exported from."
        )
    return model


def check_tensors(
    state: State,
    expected: Mapping[str, Tensor],
    original_key: Callable[[str], str] = str,
    unexpected: Iterable[str] = (),
) -> None:
    """Raise unless `state` has exactly the expected tensors. `original_key` gives the file's name for a key."""
    shared = [key for key in expected if key in state]
    faults = {
        "missing": [original_key(key) for key in expected if key not in state],
        "unexpected": [*unexpected, *(original_key(key) for key in state if key not in expected)],
        "misshapen": [
            f"{original_key(key)} (it is {tuple(state[key].shape)}, not {tuple(expected[key].shape)})"
            for key in shared
            if state[key].shape != expected[key].shape
        ],
        "quantised or integer": [
            original_key(key) for key in shared if expected[key].is_floating_point() and state[key].dtype not in _FLOATS
        ],
    }
    if not any(faults.values()):
        faults = {"NaN or infinite values in": [original_key(key) for key in shared if not _is_finite(state[key])]}
    if any(faults.values()):
        raise Unusable("; ".join(f"{fault} {listing(keys)}" for fault, keys in faults.items() if keys) + ".")


_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.sum(dtype=torch.float32).isfinite())


def listing(names: Iterable[str], most: int = 5) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
