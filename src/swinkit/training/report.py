"""report.html: one file that needs nothing else."""

import base64
import io
from collections.abc import Mapping
from datetime import timedelta
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure
from PIL.Image import Image

from swinkit.tasks.options import FlatOptions
from swinkit.tasks.trainable import Evaluation, Section, Split
from swinkit.training import curves
from swinkit.training.run_folder import RunProgress
from swinkit.training.schedule import best_epoch


def render(
    title: str, data: str, options: FlatOptions, progress: RunProgress, evaluations: Mapping[Split, Evaluation]
) -> str:
    """`evaluations` are of the best weights."""
    history = progress.history
    best = best_epoch(history, options.metric)
    duration = timedelta(seconds=round(sum(line["seconds"] for line in history)))
    summary = f"{data}. Trained to epoch {len(history)} in {duration}."
    if skipped := sum(line["skipped_steps"] for line in history):
        summary += f" {skipped} steps were skipped, since their loss or gradient was not finite."
    scores = Section(
        "Scores",
        f"Of epoch {best}, which had the best validation {options.metric}; that choice flatters validation a little. "
        "The sections after the curves are of the validation split.",
        header=["split", *(name.replace("_", " ") for name in evaluations["val"].metrics)],
        rows=[[split, *evaluation.metrics.values()] for split, evaluation in evaluations.items()],
    )
    note = "The dotted line marks the best epoch. Only the training loss includes augmentation and smoothing."
    sections = [
        scores,
        Section("Curves", note, curves.plot_run(history, options.metric, best)),
        *evaluations["val"].sections(),
    ]
    if progress.unreadable:
        sections.append(
            Section("Skipped files", header=["File and reason"], rows=[[text] for text in progress.unreadable])
        )

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters.update(figure_uri=_figure_uri, picture_uri=_picture_uri, cell=_cell)
    template = environment.from_string(files(__package__).joinpath("report.html.j2").read_text(encoding="utf-8"))
    return template.render(title=title, summary=summary, sections=sections, config=options.to_toml())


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
    return f"{value:.3f}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else value
