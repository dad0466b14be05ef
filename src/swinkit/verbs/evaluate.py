"""`swinkit.evaluate`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from swinkit._errors import SwinkitError, UsageError, suggest
from swinkit._log import log
from swinkit.data.options import DATA_OPTIONS, DataOptions, data_path, flag
from swinkit.data.samples import SPLIT_NAMES
from swinkit.data.splits.seen import run_folder_of
from swinkit.inference.options import RunOptions
from swinkit.inference.runner import Model, Runner
from swinkit.tasks import TASKS
from swinkit.training.run_folder import RunFolder
from swinkit.verbs.overrides import check_overrides


def evaluate(
    model: Model,
    data: str | os.PathLike[str] | None = None,
    *,
    split: str | None = None,
    ignore_index: int | str | None = None,
    resize: int | None = None,
    tile: int | None = None,
    scales: float | Sequence[float] | None = None,
    flip: bool = False,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    size: int | Sequence[int] | None = None,
    range: Sequence[float] | None = None,
    bands: int | Sequence[int] | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    runtime: str | None = None,
    workers: int | None = None,
    **overrides: Any,
) -> dict[str, Any]:
    """Score a model on labelled images. The result is the object that `eval --json` prints.

    `split` is train, val, test or all. By default it is val, else test; on unsplit data it is the part that the
    model's run held out, else all. Unreadable images are left out, and listed under "unreadable".
    """
    known = {**SPLIT_NAMES, "all": "all"}
    if split is not None and split.lower() not in known:
        raise UsageError(f"split must be train, val, test or all, not {split!r}.{suggest(split, known)}")
    data_options = DataOptions.parse({**overrides, "ignore_index": ignore_index})
    if not Path(path := data_path(data, data_options)).exists():
        raise SwinkitError(f"{path} does not exist.")
    overrides = {name: value for name, value in overrides.items() if name not in DATA_OPTIONS}
    check_overrides(evaluate, overrides)
    options = RunOptions(device, precision, batch_size, workers, runtime)
    runner = Runner(model, options, size=size, range=range, bands=bands, overrides=overrides)
    data_options = data_options if data_options.given() else _options_of_run(runner.model.source, path)
    task, split = TASKS[runner.model.task], split and known[split.lower()]
    segmenting = {"resize": resize, "tile": tile, "scales": scales, "flip": flip}
    return task.call(task.evaluate, runner, path, data_options, split, out=out, overwrite=overwrite, **segmenting)


def _options_of_run(source: Path | None, data: str) -> DataOptions:
    """A run's own data is read as it was in training. Other data may be laid out in another way."""
    if not (path := run_folder_of(source)):
        return DataOptions()
    run = RunFolder(path, resume=True, overwrite=False)
    if (
        not (identity := run.identity())
        or identity.data != os.path.realpath(data)
        or not (saved := run.saved_options())
    ):
        return DataOptions()
    recorded = (identity.reading or {}).get("parts", [{"options": {}}])[0]["options"]
    folders = {name: recorded[name] for name in ("images", "masks") if name in recorded}  # for any working folder
    options = DataOptions.parse(saved.given() | folders)
    if names := [flag(name) for name in options.given() if name != "ignore_index"]:
        log.info(f"The data is read with the run's {' and '.join(names)}.")
    return options
