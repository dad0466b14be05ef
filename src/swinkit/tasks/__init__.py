"""What differs between tasks: the data, the result, its drawing, the loss, the metrics and the export.

To add a task, write a package with the modules data, training, prediction, evaluation and export, and list it in
`_TASKS`. This file does not import torch, and a task's modules are imported only when they are used.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from swinkit._errors import UsageError, suggest

if TYPE_CHECKING:
    from PIL.Image import Image

    from swinkit.data.preprocess import ImageLoader
    from swinkit.data.samples import Samples
    from swinkit.tasks.exportable import ExportRules
    from swinkit.tasks.predictor import Predictor
    from swinkit.tasks.trainable import TrainingTask


class DataModule(Protocol):
    """A task's `data.py`."""

    def describe(self, dataset: Any) -> dict[str, Any]:
        """What the task adds to `check`'s report. "notes" are sentences for a terminal; the rest is for JSON."""

    def draw(self, dataset: Any, samples: "Samples", index: int, loader: "ImageLoader") -> "Image":
        """One sample with its labels, for `check --out`."""


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str  # its package's name, and its value in `--task` and config.json
    noun: str  # its name in messages
    train_options: tuple[str, ...]  # the training options that it takes, other than those that all tasks take
    sizing: str  # how `info` describes the way that an image is fitted to the model's input
    sizing_with_resize: str  # the same when `preprocessing.resize` is set, which fills the {}
    default_augment: str = "photo"

    @property
    def data(self) -> DataModule:
        return self._module("data")

    @property
    def training(self) -> Callable[..., "TrainingTask[Any, Any]"]:
        """The task's TrainingTask class. It takes data that is already split."""
        return self._module("training").Training

    @property
    def prediction(self) -> Callable[..., "Predictor[Any]"]:
        """The task's Predictor class. It takes a Runner, and the task's own options as keywords."""
        return self._module("prediction").Prediction

    @property
    def evaluate(self) -> Callable[..., dict[str, Any]]:
        """Takes a Runner, the data's path and options, a split and its own options. Gives what `eval --json` prints."""
        return self._module("evaluation").evaluate

    @property
    def export(self) -> "ExportRules":
        return self._module("export").Export()

    def call(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Call `function` with the options that are not None or False. One that it does not take is a UsageError."""
        given = {name: value for name, value in options.items() if value is not None and value is not False}
        for name in given.keys() - inspect.signature(function).parameters.keys():
            raise UsageError(f"{name} does nothing in {self.noun}.")
        return function(*args, **given)

    def takes(self, train_option: str) -> bool:
        return train_option in self.train_options or not tasks_that_take(train_option)

    def _module(self, name: str) -> Any:
        return import_module(f"{__name__}.{self.name}.{name}")


_TASKS = (
    Task(
        name="classify",
        noun="classification",
        train_options=(
            "crop_scale",
            "crop_padding",
            "mixup",
            "cutmix",
            "erasing",
            "label_smoothing",
            "class_weights",
            "teacher",
        ),
        sizing="squashed",
        sizing_with_resize="short side to {}, centre crop",
    ),
    Task(
        name="regress",
        noun="regression",
        train_options=("crop_scale", "crop_padding"),
        sizing="squashed",
        sizing_with_resize="short side to {}, centre crop",
        default_augment="none",  # a mirrored image may have another value, such as an angle
    ),
    Task(
        name="segment",
        noun="segmentation",
        train_options=("head_width", "resize", "scales", "label_smoothing", "class_weights", "dice", "ignore_index"),
        sizing="the training crop; images keep their resolution",
        sizing_with_resize="the training crop; short side to {}",
    ),
    Task(
        name="detect",
        noun="detection",
        train_options=("head", "head_width", "crop_scale", "scales"),
        sizing="images are scaled to fit, in either orientation",
        sizing_with_resize="images are scaled to fit, in either orientation",
    ),
)
TASKS = {task.name: task for task in _TASKS}


def tasks_that_take(train_option: str) -> list[str]:
    """The tasks that this option is limited to. Empty for an option that every task takes."""
    return [task.name for task in _TASKS if train_option in task.train_options]


def task_named(name: str) -> Task:
    if name.lower() not in TASKS:
        raise UsageError(f"task must be one of {', '.join(TASKS)}, not {name!r}.{suggest(name.lower(), TASKS)}")
    return TASKS[name.lower()]
