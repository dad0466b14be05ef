"""The training loop. It knows steps, epochs and saving, and nothing about the task."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from swinkit import weights
from swinkit._errors import SwinkitError, UsageError
from swinkit.tasks.options import Validation
from swinkit.tasks.trainable import Evaluation, Split, TrainingTask
from swinkit.training import schedule
from swinkit.training.batches import Batches, Lookahead
from swinkit.training.display import Display
from swinkit.training.learner import Learner, Step
from swinkit.training.run_folder import EpochTotals, RunFolder, RunProgress

_MAX_UNREADABLE = 10_000  # files that a run remembers and lists


class Loop:
    def __init__(
        self,
        task: TrainingTask,
        validation: Validation,
        learner: Learner,
        batches: Batches,
        run: RunFolder,
        display: Display,
    ) -> None:
        self.task, self.learner, self.batches, self.run, self.display = task, learner, batches, run, display
        self.optimization, self.machine, self.processes = learner.optimization, learner.machine, learner.processes
        self.validation = validation
        self.progress = RunProgress()
        self._evaluations: dict[int, Evaluation] = {}  # by epoch: the top and the last, unless from before a resume
        self._signal: int | None = None
        self._saved_at = time.monotonic()
        self._unreadable_listed = 0

    @property
    def best_epoch(self) -> int:
        return schedule.best_epoch(self.progress.history, self.validation.metric)

    def restore(self) -> None:
        self.progress, tensors = self.processes.run_on_main(self.run.read_state)
        try:
            self.learner.restore(tensors)
        except (RuntimeError, KeyError, ValueError) as error:  # its tensors are those of another model
            raise self.run.damaged_state(error) from error
        if self.progress.loss_scale:
            self.learner.scaler.load_state_dict(self.progress.loss_scale)
        history, totals = self.progress.history, self.progress.totals
        if self.optimization.epochs < len(history) + bool(totals.steps):
            raise UsageError(f"{self.run.path} is already past epoch {self.optimization.epochs}.")
        if history and not self.learner.top and (totals.steps or not self._is_top()):  # format 1 kept it in best/
            self.learner.keep_as_top(self.processes.run_on_main(lambda: weights.load(self.run.path / "best")))
        self.display.info(f"Resuming after step {self._step_number():,}.")

    def train(self) -> None:
        done = self._step_number()
        board = self.run.path / "tensorboard" if self.machine.tensorboard else None
        self.display.start(self.optimization.epochs * self.batches.steps_per_epoch - done, board, done)
        with self._defer_signals():
            if self.progress.history and not self.progress.totals.steps:
                self._publish()  # the last run may have been killed while it wrote these files
            while len(self.progress.history) < self.optimization.epochs and not self._is_out_of_patience():
                self._epoch(len(self.progress.history) + 1)
        if len(self.progress.history) < self.optimization.epochs:
            self.display.info(
                f"Stopped early: {self.validation.metric} has not improved for {self.validation.patience} epochs."
            )

    def evaluate_best(self, split: Split) -> Evaluation:
        known = self._evaluations.get(self.best_epoch) if split == "val" else None
        return known or self._evaluate(self._best_model(), split)

    def _evaluate(self, model: nn.Module, split: Split) -> Evaluation:
        model.eval()
        predictions, unreadable = [], []
        total = math.ceil(self.task.counts[split] / self.optimization.batch_size / self.processes.count)
        for batch in self.display.tracked(self.batches.evaluation(split), total, split):
            if self._signal:
                break
            if batch.images:
                with torch.no_grad(), self.learner.autocast():
                    predictions.append(self.task.predict(model, batch.data))
            unreadable += batch.unreadable
        self._save_or_stop(save_when_due=False)
        predictions = self.processes.gather(predictions)
        self._record_unreadable(self.processes.gather(unreadable))
        self._list_unreadable()
        if not predictions:
            raise SwinkitError(f"No image of the {split} split could be read.")
        return self.task.score(split, predictions)

    def _epoch(self, epoch: int) -> None:
        totals, steps = self.progress.totals, self.batches.steps_per_epoch
        if epoch > 1 and not totals.steps and self._is_top():
            self.learner.keep_as_top(self.learner.result)
        self.learner.model.train()
        with self.display.epoch(f"epoch {epoch}/{self.optimization.epochs}", steps):
            batches = self.batches.training(epoch, totals.steps)
            while totals.steps < steps:
                self._step(batches)
                self._save_or_stop(save_when_due=totals.steps < steps)
        self._list_unreadable()
        if not totals.images and not totals.skipped_steps:
            raise SwinkitError("No image of the train split could be read.")
        if totals.skipped_steps:
            self.display.warn(
                f"Skipped {totals.skipped_steps} of {steps} steps, whose loss or gradient was not finite."
            )

        started = time.monotonic()
        scores = self._validate(epoch) if "val" in self.batches.scored_splits else {"interval": None}
        line = {
            "epoch": epoch,
            "step": self._step_number(),
            "lr": self.learner.optimizer.peak_lr * self._rate_factor(self._step_number() - 1),
            "loss": totals.loss_sum / totals.images if totals.images else None,
            **scores,
            "images": totals.images,
            "skipped_steps": totals.skipped_steps,
            "images_per_second": round(totals.images / totals.seconds, 2),
            "seconds": round(totals.seconds + time.monotonic() - started, 2),
        }
        self.progress.history.append(line)
        self.progress.totals = EpochTotals()
        if self._is_top():
            self.learner.top = None
        top = schedule.top_epoch(self.progress.history, self.validation.metric)
        self._evaluations = {number: each for number, each in self._evaluations.items() if number in (top, epoch)}
        self._commit()
        self._publish()
        self.display.end_epoch(line, self.validation.metric)
        self._save_or_stop(save_when_due=False)

    def _validate(self, epoch: int) -> dict[str, Any]:
        """The scores for the epoch's line, and the interval of the one that picks the best epoch."""
        evaluation = self._evaluations[epoch] = self._evaluate(self.learner.result, "val")
        figures, metric = evaluation.metrics, self.validation.metric
        if not math.isfinite(figures.get("loss") or 0):
            self._diverged("The validation loss is not finite")
        if epoch == 1 and figures[metric] is None:
            instead = "the loss stands in" if "loss" in figures else "the last epoch counts as the best"
            self.display.warn(f"The validation split does not define {metric}, so {instead}.")
        self.display.record(self._step_number(), "val", figures)
        scores = {f"val_{name}": value for name, value in figures.items()}
        metric = schedule.deciding_metric(scores, metric)
        return scores | {"interval": evaluation.intervals([metric]).get(metric)}

    def _step(self, batches: Lookahead) -> None:
        totals, number, started = self.progress.totals, self._step_number(), time.monotonic()
        factor = self._rate_factor(number)
        step = self.learner.step(batches, self.batches.accumulate, number, factor)
        self._count(step)
        totals.seconds += time.monotonic() - started
        self.display.step(totals.steps, totals.loss_sum / max(totals.images, 1), totals.images / totals.seconds)
        figures = {
            "loss": step.loss,
            "lr": self.learner.optimizer.peak_lr * factor,
            "gradient_norm": step.gradient_norm,
        }
        self.display.record(number + 1, "train", figures)

    def _count(self, step: Step) -> None:
        progress, totals = self.progress, self.progress.totals
        self._record_unreadable(step.unreadable)
        totals.steps += 1
        if step.is_finite:
            totals.images += step.images
            totals.loss_sum += step.loss * step.images
            progress.skipped_in_a_row = 0
            return
        totals.skipped_steps += 1
        progress.skipped_in_a_row += 1
        # fp16 finds its loss scale by overflowing, which takes some steps.
        limit = 25 if self.machine.precision == "fp16" else 10
        if progress.skipped_in_a_row >= min(limit, self.optimization.epochs * self.batches.steps_per_epoch):
            self._diverged(f"The loss or its gradient was not finite for {progress.skipped_in_a_row} steps in a row")

    def _diverged(self, what: str) -> NoReturn:
        causes = [
            f"a rate that is too high (lower --lr {self.optimization.lr:g} and --head-lr, or raise --warmup-epochs)"
        ]
        if self.machine.precision == "fp16":
            causes.append("fp16's narrow range (use --precision bf16 or fp32)")
        causes.append("values that are not finite in the starting weights, the teacher or the images")
        raise SwinkitError(f"{what}, so the run stopped. Likely causes: {'; '.join(causes)}.")

    def _step_number(self) -> int:
        return len(self.progress.history) * self.batches.steps_per_epoch + self.progress.totals.steps

    def _rate_factor(self, number: int) -> float:
        return schedule.rate_factor(
            self.optimization, number, self.batches.steps_per_epoch, self.progress.history, self.validation.metric
        )

    def _is_top(self) -> bool:
        return schedule.top_epoch(self.progress.history, self.validation.metric) == len(self.progress.history)

    def _best_model(self) -> nn.Module:
        return self.learner.result if self.best_epoch == len(self.progress.history) else self.learner.top_model()

    def _is_out_of_patience(self) -> bool:
        stale = schedule.epochs_without_gain(self.progress.history, self.validation.metric)
        return bool(stale) and not self.progress.totals.steps and 0 < self.validation.patience <= stale[-1]

    def _record_unreadable(self, messages: list[str]) -> None:
        if messages:
            self.progress.unreadable = list(dict.fromkeys(self.progress.unreadable + messages))[:_MAX_UNREADABLE]

    def _list_unreadable(self) -> None:
        for message in self.progress.unreadable[self._unreadable_listed :]:
            self.display.warn(f"Skipped: {message}")
        self._unreadable_listed = len(self.progress.unreadable)

    def _commit(self) -> None:
        self.progress.loss_scale = self.learner.scaler.state_dict()
        state = self.progress, self.learner.tensors()
        self.processes.run_on_main(lambda: self.run.commit(state, self.task.for_saving(self.learner.result)))
        self._saved_at = time.monotonic()

    def _publish(self) -> None:
        history = self.progress.history
        self.processes.run_on_main(lambda: self.run.publish(history, self.task.for_saving(self._best_model())))

    def _save_or_stop(self, save_when_due: bool) -> None:
        """The processes decide together, since a signal or the clock may reach one of them first."""
        is_due = save_when_due and time.monotonic() - self._saved_at >= 60 * self.machine.save_minutes
        stop, save = self.processes.all_sum(self._signal is not None, is_due)
        if (stop or save) and self.progress.totals.steps:
            self._commit()
        if stop:
            self.display.warn("Interrupted, and saved. Add --resume to the same command to continue.")
            raise KeyboardInterrupt if self._signal == signal.SIGINT else SystemExit(128 + signal.SIGTERM)

    @contextmanager
    def _defer_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM wait for the end of the step. A second Ctrl-C does not."""

        def note(number: int, frame: Any) -> None:
            if self._signal == number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
