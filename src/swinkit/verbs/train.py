"""`swinkit.train`: joins the data, the model, the run folder and the loop."""

import importlib.util
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from swinkit import weights
from swinkit._device import pick_device
from swinkit._errors import UsageError
from swinkit._files import expand_home
from swinkit.data.splits.seen import Memory, extend_record, save_held_out
from swinkit.models import Network
from swinkit.tasks.options import FlatOptions, read_config
from swinkit.tasks.trainable import TrainingTask
from swinkit.training import defaults, failures, preflight
from swinkit.training.batches import Batches, reseed
from swinkit.training.display import Display, plan
from swinkit.training.finishing import TrainResult, finish
from swinkit.training.learner import Learner
from swinkit.training.loop import Loop
from swinkit.training.preparing import prepare_data
from swinkit.training.processes import Processes
from swinkit.training.run_folder import Identity, RunFolder


def train(
    data: Any,
    out: str | os.PathLike[str],
    *,
    config: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> TrainResult:
    """Train a model for the task that the layout of `data` shows, and keep the run in the folder `out`.

    `data` is a folder or a file. For a classifier it may also be a map-style Dataset of `(image, label)`, or a dict of
    those by split.

    `options` are the flags of `swinkit train`, such as `model="swin_s"`, `epochs=5` or `batch_size=32`. They take
    precedence over those in the TOML file `config`. `resume` continues the run in `out`, or starts it if there is none.
    """
    asked = FlatOptions.parse(options)
    if config:
        asked = defaults.with_config(asked, read_config(expand_home(config)))
    run = RunFolder(Path(expand_home(out)), resume, overwrite)
    with ExitStack() as stack:
        stack.callback(run.release)
        stack.enter_context(failures.explain_memory_errors(failures.WHILE_TRAINING))
        loop, resolved = _set_up(data, asked, run, stack)
        loop.train()
        return finish(loop, resolved)


def _set_up(source: Any, options: FlatOptions, run: RunFolder, stack: ExitStack) -> tuple[Loop, FlatOptions]:
    options, processes, started_as = _open_run(options, run)
    stack.enter_context(processes.use_device())
    display = Display(processes.is_main)
    stack.callback(display.close)

    with failures.explain_memory_errors(failures.WHILE_READING):
        options, task, memory, identity, holds_out = prepare_data(source, options, started_as, run.path, processes)
    with failures.explain_memory_errors(failures.WHILE_BUILDING):
        model = processes.run_on_main(lambda: _model(task, options, memory, run))
    options = defaults.resolve(options, task, model, processes)
    _refuse_deleting_sources(options, run)
    groups = options.grouped()
    splits = preflight.readable_splits(dict(task.prepare(groups, model, processes.device)), display)
    batches = Batches(splits, groups.optimization, groups.machine, processes, task.data.splits["train"].items)
    stack.callback(batches.close)
    if started_as:
        _check_total_batch(started_as.total_batch, batches.total_batch, run.path)

    loop = Loop(task, groups.validation, Learner(model, task, groups, processes), batches, run, display)
    processes.run_on_main(lambda: preflight.check_disk_space(run.path, model, groups))
    display.info(plan(task, options, batches))
    if started_as:
        loop.restore()
    processes.run_on_main(lambda: run.begin(options, identity._replace(total_batch=batches.total_batch)))
    if holds_out and not started_as:
        processes.run_on_main(lambda: save_held_out(task.data.splits["val"], run.path))
    return loop, options


def _open_run(options: FlatOptions, run: RunFolder) -> tuple[FlatOptions, Processes, Identity | None]:
    """The identity is None unless there is a saved state to resume from."""
    processes = Processes(pick_device(options.device))
    processes.run_on_main(run.check)
    saved, identity = processes.run_on_main(lambda: (run.saved_options(), run.identity() if run.has_state() else None))
    if saved:
        options = defaults.resumed(saved, options, run.path)
        if processes.count == 1:  # a group has already been formed on its devices
            processes = Processes(pick_device(options.device))
    if options.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise UsageError("--tensorboard needs TensorBoard: pip install tensorboard")
    return options, processes, identity


def _model(task: TrainingTask, options: FlatOptions, memory: Memory, run: RunFolder) -> Network:
    reseed(options.seed, "weights")
    model = weights.load(run.path / "last") if run.has_state() else task.new_model(options)
    if not (run.has_state() and model.image_record):
        model.image_record = extend_record(memory.record, task.data.splits["train"], task.data.splits.get("val"))
    return model


def _refuse_deleting_sources(options: FlatOptions, run: RunFolder) -> None:
    for source in (options.model, options.teacher):
        if run.overwrite and isinstance(source, str) and Path(source).is_relative_to(os.path.realpath(run.path)):
            raise UsageError(
                f"Overwriting {run.path} would delete {source}, which this run needs. Choose another --out."
            )


def _check_total_batch(before: int, now: int, run: Path) -> None:
    if before != now:
        raise UsageError(
            f"{run} takes {before} images a step, not {now}. "
            "Keep the product of --batch-size, --accumulate and the number of processes as it was."
        )
