"""What differs between tasks: the data, the result, its drawing, the loss and the metrics.

Each task is a package with the same four modules, which a verb imports only when that task runs:
`training.Training`, `prediction.Prediction`, `evaluation.evaluate`, and `checking.read`, `describe` and `draw`.
"""

import inspect
import os
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from swinkit._errors import UsageError, suggest
from swinkit._files import expand_home

NOUNS = {"classify": "classification", "segment": "segmentation", "detect": "detection"}


def part(task: str, name: Literal["training", "prediction", "evaluation", "checking"]) -> ModuleType:
    if task not in NOUNS:
        raise UsageError(f"task must be one of {', '.join(NOUNS)}, not {task!r}.{suggest(task, NOUNS)}")
    return import_module(f"swinkit.tasks.{task}.{name.replace('checking', 'data')}")


def own_options(function: Callable[..., Any], task: str, **options: Any) -> dict[str, Any]:
    """The options that were given, if the task's function takes them all."""
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    for name in given.keys() - inspect.signature(function).parameters.keys():
        raise UsageError(f"{name} does nothing in {NOUNS[task]}.")
    return given


def task_of_data(data: str | os.PathLike[str]) -> str:
    """Told from the names of its files and folders."""
    from swinkit.data.layouts import holds_objects
    from swinkit.data.layouts.masks import holds_masks

    path = expand_home(data)
    masks, objects = (holds_masks(path), holds_objects(path)) if Path(path).exists() else (False, False)
    if masks and objects:
        raise UsageError(f"{path} holds both masks and boxes. Choose with --task segment or --task detect.")
    return "segment" if masks else "detect" if objects else "classify"
