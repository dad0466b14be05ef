"""The end of a run: the best weights' scores, and the report. This is the only use of the test split."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swinkit._errors import SwinkitError
from swinkit.tasks.intervals import Intervals
from swinkit.tasks.options import FlatOptions
from swinkit.tasks.trainable import Evaluation, Split
from swinkit.training import report
from swinkit.training.display import data_summary, with_interval
from swinkit.training.loop import Loop


@dataclass(frozen=True)
class TrainResult:
    out: Path  # the run folder, which `swinkit.load` opens
    best_epoch: int  # counted from 1
    metrics: dict[str, Any]  # of the best weights on the validation split; empty if there is none
    test_metrics: dict[str, Any]  # and on the test split
    history: list[dict[str, Any]]  # the lines of metrics.jsonl
    intervals: Intervals  # 95% confidence intervals of `metrics`
    test_intervals: Intervals


def finish(loop: Loop, options: FlatOptions) -> TrainResult:
    evaluations: dict[Split, Evaluation] = {}
    try:
        for split in loop.batches.scored_splits:
            try:
                evaluations[split] = loop.evaluate_best(split)
            except SwinkitError as error:
                loop.display.warn(f"The {split} split gets no score. {error}")
    finally:  # whatever happened, the run has been trained
        scores = {split: report.Scores.of(evaluation) for split, evaluation in evaluations.items()}
        loop.processes.run_on_main(lambda: _write_results(loop, options, scores, evaluations.get("val")))

    run, metric = loop.run.path, options.metric
    parts = [
        f", {split} {metric} {with_interval(each.metrics[metric], each.intervals.get(metric))}"
        for split, each in scores.items()
        if each.metrics[metric] is not None
    ]
    which = "the last" if loop.best_epoch == len(loop.progress.history) else "clearly better than the last"
    loop.display.info(f"Best: epoch {loop.best_epoch} ({which}){''.join(parts)}.")
    loop.display.info(f"Weights: {run / 'best'}\nReport: {run / 'report.html'}")
    val, test = (scores.get(split, report.Scores({}, {})) for split in ("val", "test"))
    history = loop.progress.history
    return TrainResult(run, loop.best_epoch, val.metrics, test.metrics, history, val.intervals, test.intervals)


def _write_results(
    loop: Loop, options: FlatOptions, scores: dict[Split, report.Scores], validation: Evaluation | None
) -> None:
    run = loop.run
    if "test" in scores:
        run.record_test({"epoch": loop.best_epoch, **scores["test"]._asdict()})
    common = run.path.resolve().name, data_summary(loop.task), options, loop.progress, scores
    try:
        page = report.render(*common, validation.sections() if validation else [])
    except Exception as error:  # plots and pictures of users' data can fail in many ways, and the scores matter more
        loop.display.warn(f"The report has only scores and curves, since drawing the rest failed: {error!r}")
        page = report.render(*common, [])
    run.write("report.html", page)
