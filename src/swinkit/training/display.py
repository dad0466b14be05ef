"""What a run tells its user as it goes: on standard error, and in TensorBoard."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress

from swinkit._files import write_errors
from swinkit._log import log
from swinkit._numbers import format_score
from swinkit._progress import stderr, with_progress
from swinkit.tasks.intervals import Interval
from swinkit.tasks.options import FlatOptions
from swinkit.tasks.trainable import TrainingTask
from swinkit.training.batches import Batches
from swinkit.training.schedule import deciding_metric


def plan(task: TrainingTask, options: FlatOptions, batches: Batches) -> str:
    panels = (panel.splitlines() for panel in options.to_toml().split("\n\n"))
    lines = [f"{title[2:]}: {', '.join(settings).replace(' = ', '=')}" for title, *settings in panels]
    steps = f"Steps: {batches.steps_per_epoch:,} an epoch, of up to {batches.total_batch:,} images."
    return "\n".join([f"Data: {data_summary(task)}.", *lines, steps])


def data_summary(task: TrainingTask) -> str:
    return f"{task.summary}; " + ", ".join(f"{count:,} {split}" for split, count in task.counts.items()) + " images"


def with_interval(score: float, interval: Interval | None) -> str:
    ends = " to ".join(format_score(end, 3) for end in interval or ())
    return format_score(score, 4) + (f" (95%: {ends})" if ends else "")


class Display:
    """Silent in every process but the first."""

    def __init__(self, is_main: bool) -> None:
        self.is_main = is_main
        # Training takes long, so it reports progress in Python too, unless the logger's level was set.
        self.verbose = is_main and (log.isEnabledFor(logging.INFO) or log.level == logging.NOTSET)
        self._bar: Progress | None = None
        self._tensorboard: Any = None

    def info(self, text: str) -> None:
        if self.verbose and log.isEnabledFor(logging.INFO):
            log.info(text)
        elif self.verbose:
            stderr.print(text, soft_wrap=True)

    def warn(self, text: str) -> None:
        if self.is_main:
            log.warning(text)

    def start(self, steps_left: int, board: Path | None, steps_done: int) -> None:
        self._steps_left, self._steps_timed = steps_left, 0
        self._started = self._shown = time.monotonic()
        if board and self.is_main:
            from torch.utils.tensorboard import SummaryWriter

            with write_errors(board):  # the purge hides what an interrupted run logged after its last save
                self._tensorboard = SummaryWriter(str(board), purge_step=steps_done + 1)

    @contextmanager
    def epoch(self, title: str, steps: int) -> Iterator[None]:
        """A bar on a terminal; elsewhere, a line every half minute."""
        self._title = title
        if not (self.verbose and (stderr.is_terminal or stderr.is_jupyter)):
            yield
            return
        columns = (title, BarColumn(20), "{task.description}")
        with Progress(*columns, console=stderr, transient=True, auto_refresh=False) as self._bar:
            self._bar.add_task("", total=steps)
            yield

    def step(self, done: int, loss: float, images_per_second: float) -> None:
        self._steps_left, self._steps_timed = self._steps_left - 1, self._steps_timed + 1
        now = time.monotonic()
        if now - self._shown < (0.2 if self._bar else 30):
            return
        self._shown, status = now, f"loss {loss:.4f}  {images_per_second:.1f} images/s  {self._time_left()}"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done, description=status, refresh=True)
        else:
            self.info(f"{self._title}  step {done}  {status}")

    def tracked(self, batches: Iterator[Any], total: int, title: str) -> Iterator[Any]:
        return with_progress(batches, total, title) if self.verbose else batches

    def end_epoch(self, line: Mapping[str, Any], metric: str) -> None:
        deciding = f"val_{deciding_metric(line, metric)}"
        figures = "  ".join(
            f"{name} {with_interval(line[name], line['interval'] if name == deciding else None)}"
            for name in dict.fromkeys(("loss", "val_loss", deciding))
            if line.get(name) is not None
        )
        self.info(f"{self._title}  {figures}  {line['images_per_second']:.1f} images/s  {self._time_left()}")
        self._shown = time.monotonic()

    def record(self, step: int, group: str, figures: Mapping[str, float | None]) -> None:
        for name, value in figures.items():
            if self._tensorboard and value is not None:
                with self._logging():
                    self._tensorboard.add_scalar(f"{group}/{name}", value, step)

    def close(self) -> None:
        if self._tensorboard:
            with self._logging():
                self._tensorboard.close()

    @contextmanager
    def _logging(self) -> Iterator[None]:
        """A log that cannot be written is no reason to lose the run."""
        try:
            yield
        except OSError as error:
            self._tensorboard = None
            self.warn(f"Could not write TensorBoard's log, so it ends here: {error.strerror or error}.")

    def _time_left(self) -> str:
        seconds = (time.monotonic() - self._started) / max(self._steps_timed, 1) * self._steps_left
        return f"{timedelta(seconds=round(seconds))} left"
