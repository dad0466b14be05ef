"""report.html: one file that needs nothing else."""

import base64
import io
from collections.abc import Mapping
from datetime import timedelta
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure
from PIL.Image import Image

from swinkit._numbers import format_score
from swinkit.tasks.intervals import Intervals
from swinkit.tasks.options import FlatOptions
from swinkit.tasks.trainable import Evaluation, Section, Split
from swinkit.training import curves
from swinkit.training.run_folder import RunProgress
from swinkit.training.schedule import best_epoch


class Scores(NamedTuple):
    metrics: dict[str, Any]
    intervals: Intervals

    @staticmethod
    def of(evaluation: Evaluation) -> "Scores":
        names = [name for name in evaluation.metrics if name != "images"]
        intervals = evaluation.intervals(names)
        return Scores(evaluation.metrics, {name: intervals.get(name) for name in names})


def render(
    title: str,
    data: str,
    options: FlatOptions,
    progress: RunProgress,
    scores: Mapping[Split, Scores],
    of_task: list[Section],
) -> str:
    """`scores` and the task's own sections are of the best weights."""
    history = progress.history
    best = best_epoch(history, options.metric)
    duration = timedelta(seconds=round(sum(line["seconds"] for line in history)))
    summary = f"{data}. Trained to epoch {len(history)} in {duration}."
    if skipped := sum(line["skipped_steps"] for line in history):
        summary += f" {skipped} steps were skipped, since their loss or gradient was not finite."
    note = (
        "The dotted line marks the epoch in best/, and the band is the score's 95% interval. "
        "Only the training loss includes augmentation and smoothing."
    )
    sections = [
        _scores_section(scores, best, best == len(history), options.metric),
        Section("Curves", note, curves.plot_run(history, options.metric, best)),
        *of_task,
    ]
    if progress.unreadable:
        sections.append(
            Section("Skipped files", header=["File and reason"], rows=[[text] for text in progress.unreadable])
        )

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(figure_uri=_figure_uri, picture_uri=_picture_uri, cell=_cell)
    template = environment.from_string(files(__package__).joinpath("report.html.j2").read_text(encoding="utf-8"))
    return template.render(title=title, summary=summary, sections=sections, config=options.to_toml())


def _scores_section(scores: Mapping[Split, Scores], epoch: int, is_last: bool, metric: str) -> Section:
    if not scores:
        return Section("Scores", "There are none, since no image could be both kept out of training and scored.")
    first = next(iter(scores.values())).metrics
    # Among five classes or fewer, top-5 is always right.
    names = [name for name in first if name != "top5" or any(each.metrics[name] < 1 for each in scores.values())]
    rows: list[list[Any]] = []
    for split, each in scores.items():
        ends = [each.intervals.get(name) for name in names]
        rows.append([split, *(each.metrics[name] for name in names)])
        rows.append(["95% interval", *(" to ".join(map(_cell, pair)) if pair else "" for pair in ends)])
    why = "the last" if is_last else f"whose validation {metric} beat the last epoch's by more than the noise"
    note = f"Of epoch {epoch}, {why}. The sections after the curves are of the validation split."
    return Section("Scores", note, header=["split", *(name.replace("_", " ") for name in names)], rows=rows)


def _figure_uri(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150)
    return _uri("png", buffer)


def _picture_uri(image: Image) -> str:
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, "jpeg", quality=88)
    return _uri("jpeg", buffer)


def _uri(kind: str, buffer: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _cell(value: Any) -> str:
    if value is None or value != value:
        return "n/a"
    if isinstance(value, float):
        return format_score(value, 3)
    return f"{value:,}" if isinstance(value, int) else value
