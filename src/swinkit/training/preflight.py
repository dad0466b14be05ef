"""Checks, before the first epoch, of what would otherwise fail only at its end or at the run's."""

import shutil
from pathlib import Path

from torch import nn

from swinkit._errors import SwinkitError
from swinkit.tasks.options import TrainOptions
from swinkit.tasks.trainable import Examples, Split
from swinkit.training.display import Display


def readable_splits(splits: dict[Split, Examples], display: Display) -> dict[Split, Examples]:
    """Refuses a val split with no readable image. Such a test split is only dropped, since the run can do without."""
    usable = dict(splits)
    for split in splits.keys() - {"train"}:
        if failure := _first_failure_if_all_fail(splits[split]):
            message = f"No image of the {split} split can be read. {failure}."
            if split == "val":
                raise SwinkitError(message)
            display.warn(f"{message} The run gets no test score.")
            del usable[split]
    return usable


def check_disk_space(run: Path, model: nn.Module, options: TrainOptions) -> None:
    """Refuses only a run that is sure not to fit. What the folder holds now will be replaced."""
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    moments = 1 if options.optimization.optimizer == "muon" else 2
    state = weights * (2 if options.regularization.ema else 1)
    state += moments * sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    needed = 2 * weights + state * min(options.optimization.epochs, 2)  # a new state is written beside the old one
    try:
        existing = next(folder for folder in (run.absolute(), *run.absolute().parents) if folder.exists())
        disk = shutil.disk_usage(existing)
        replaced = sum(file.stat().st_size for file in (*run.glob("*.safetensors"), *run.glob("*/*.safetensors")))
    except OSError:
        return  # creating the folder will name the cause
    if disk.total and (room := disk.free + replaced) < needed:  # some mounted stores report no size
        raise SwinkitError(f"{run} needs at least {needed / 1e6:,.0f} MB, and its disk has {room / 1e6:,.0f} MB free.")


def _first_failure_if_all_fail(examples: Examples) -> SwinkitError | None:
    first = None
    for index in range(len(examples)):
        try:
            examples[index]
        except SwinkitError as error:
            first = first or error
        else:
            return None
    return first
