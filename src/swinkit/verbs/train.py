"""`swinkit.train`: joins the data, the model, the run folder and the loop."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swinkit import weights
from swinkit._device import is_out_of_memory, pick_device
from swinkit._errors import SwinkitError, UsageError
from swinkit._files import expand_home
from swinkit.data.layouts.choosing import choose_layout
from swinkit.data.options import DataOptions
from swinkit.tasks import task_named
from swinkit.tasks.options import FlatOptions, read_config
from swinkit.tasks.trainable import Evaluation, Split, TrainingTask
from swinkit.training import defaults, report, schedule
from swinkit.training.batches import Batches, reseed
from swinkit.training.display import Display
from swinkit.training.learner import Learner
from swinkit.training.loop import Loop
from swinkit.training.processes import Processes
from swinkit.training.run_folder import RunFolder


@dataclass(frozen=True)
class TrainResult:
    out: Path  # the run folder, which `swinkit.load` opens
    best_epoch: int  # counted from 1
    metrics: dict[str, Any]  # of the best weights on the validation split
    test_metrics: dict[str, Any]  # and on the test split; empty if there is none
    history: list[dict[str, Any]]  # the lines of metrics.jsonl


def train(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    config: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> TrainResult:
    """Train a model to classify, segment or detect, as the layout of `data` says, and keep the run in the folder `out`.

    `options` are the flags of `swinkit train`, such as `model="swin_s"`, `epochs=5` or `batch_size=32`. They take
    precedence over those in the TOML file `config`. `resume` continues the run in `out`, or starts it if there is none.
    """
    asked = FlatOptions.parse(options).with_defaults(**(read_config(expand_home(config)).given() if config else {}))
    run = RunFolder(Path(expand_home(out)), resume, overwrite)
    with ExitStack() as stack:
        stack.callback(run.release)
        stack.enter_context(_report_memory_errors())
        loop, resolved = _set_up(expand_home(data), asked, run, stack)
        loop.train()
        return _finish(loop, resolved)


def _set_up(data: str, options: FlatOptions, run: RunFolder, stack: ExitStack) -> tuple[Loop, FlatOptions]:
    processes = Processes(pick_device(options.device))
    processes.run_on_main(run.check)
    saved, started_as, has_state = processes.run_on_main(lambda: (run.saved_options(), run.identity(), run.has_state()))
    if saved:
        options = defaults.resumed(saved, options, run.path)
        if processes.count == 1:  # a group has already been formed on its devices
            processes = Processes(pick_device(options.device))
    if options.tensorboard and not importlib.util.find_spec("tensorboard"):
        raise UsageError("--tensorboard needs TensorBoard: pip install tensorboard")
    stack.enter_context(processes.use_device())

    options, task = _read_data(data, defaults.before_data(options))
    reseed(options.seed, "weights")
    model = processes.run_on_main(lambda: weights.load(run.path / "last") if has_state else task.new_model(options))
    options = defaults.resolve(options, task, model, processes)
    for source in (options.model, options.teacher):
        if run.overwrite and isinstance(source, str) and Path(source).is_relative_to(run.path.resolve()):
            raise UsageError(
                f"Overwriting {run.path} would delete {source}, which this run needs. Choose another --out."
            )
    groups = options.grouped()
    batches = Batches(task.prepare(groups, model, processes.device), groups.optimization, groups.machine, processes)
    stack.callback(batches.close)
    identity = {
        "data": str(Path(data).resolve()),
        "fingerprint": task.fingerprint,
        "total_batch": batches.total_batch,
    }
    if len(set(processes.gather([task.fingerprint]))) > 1:
        raise SwinkitError(f"The machines do not see the same files in {data}.")
    if has_state:
        _check_unchanged(started_as, identity, run.path)

    display = Display(processes.is_main)
    stack.callback(display.close)
    loop = Loop(task, groups.validation, Learner(model, task, groups, processes), batches, run, display)
    display.info(_plan(task, options, batches))
    if has_state:
        loop.restore()
    processes.run_on_main(lambda: run.begin(options, identity))
    if not has_state:
        processes.run_on_main(lambda: task.record_split(run.path))
    return loop, options


def _read_data(data: str, options: FlatOptions) -> tuple[FlatOptions, TrainingTask]:
    if options.task:
        defaults.check_task(options, task_named(options.task))
    reading = choose_layout(data, options.task, DataOptions.parse(options.given()))
    task = task_named(reading.task)
    options = options.replace(task=task.name)
    defaults.check_task(options, task)
    return options, task.training(reading.read(), options)


def _check_unchanged(before: dict[str, Any], now: dict[str, Any], run: Path) -> None:
    if before["fingerprint"] != now["fingerprint"]:
        raise SwinkitError(
            f"The files or labels in {now['data']} are not those that {run} was started on, in {before['data']}. "
            f"To go on from its weights, start another run with --model {run}."
        )
    if before["total_batch"] != now["total_batch"]:
        raise UsageError(
            f"{run} takes {before['total_batch']} images a step, not {now['total_batch']}. "
            "Keep the product of --batch-size, --accumulate and the number of processes as it was."
        )


def _plan(task: TrainingTask, options: FlatOptions, batches: Batches) -> str:
    panels = (panel.splitlines() for panel in options.to_toml().split("\n\n"))
    lines = [f"{title[2:]}: {', '.join(settings).replace(' = ', '=')}" for title, *settings in panels]
    steps = f"Steps: {batches.steps_per_epoch:,} an epoch, of up to {batches.total_batch:,} images."
    return "\n".join([f"Data: {_data_summary(task)}.", *lines, steps])


def _data_summary(task: TrainingTask) -> str:
    return f"{task.summary}; " + ", ".join(f"{count:,} {split}" for split, count in task.counts.items()) + " images"


def _finish(loop: Loop, options: FlatOptions) -> TrainResult:
    """Score the best weights, and write the report. This is the only use of the test split."""
    run, history = loop.run, loop.progress.history
    evaluations: dict[Split, Evaluation] = {"val": loop.best_evaluation} if loop.best_evaluation else {}
    if pending := [split for split in loop.task.counts if split != "train" and split not in evaluations]:
        best = loop.processes.run_on_main(lambda: weights.load(run.path / "best")).to(loop.processes.device)
        evaluations |= {split: loop.evaluate(best, split) for split in pending}

    epoch = schedule.best_epoch(history, options.metric)
    metrics = {split: evaluation.metrics for split, evaluation in evaluations.items()}

    def write_results() -> None:
        if "test" in metrics:
            run.record_test(epoch, metrics["test"])
        page = report.render(run.path.resolve().name, _data_summary(loop.task), options, loop.progress, evaluations)
        run.write("report.html", page)

    loop.processes.run_on_main(write_results)
    scores = [
        f", {split} {options.metric} {m[options.metric]:.4f}"
        for split, m in metrics.items()
        if m[options.metric] is not None
    ]
    loop.display.info(
        f"Best: epoch {epoch}{''.join(scores)}.\nWeights: {run.path / 'best'}\nReport: {run.path / 'report.html'}"
    )
    return TrainResult(run.path, epoch, metrics["val"], metrics.get("test", {}), history)


@contextmanager
def _report_memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        text = str(error)
        if "DataLoader worker" in text or "shared memory" in text:
            raise SwinkitError(
                "Reading images failed, most likely for lack of memory or shared memory. Lower --workers. "
                f"({text.splitlines()[0]})"
            ) from error
        if is_out_of_memory(error):
            raise SwinkitError(
                "Out of memory. These keep the recipe as it is, and work with --resume: halve "
                "--batch-size and double --accumulate, or add --checkpointing. "
                "Otherwise try --precision bf16 on a GPU, --freeze 2, a smaller --size or a smaller --model."
            ) from error
        raise
