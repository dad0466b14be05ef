from pathlib import Path
from typing import Annotated, Any

import typer

import swinkit
from swinkit.cli import options, output

_MAX_ROWS = 20
_RANKS_CLASSES = ("f1", "iou", "box_ap")


@options.with_flags(options.DATA, options.SEGMENTING, options.RUNTIME, options.RUNNING, options.OVERRIDES)
def evaluate(
    data: options.Data,
    model: options.Model = options.DEFAULT_MODEL,
    split: Annotated[
        str | None,
        typer.Option(
            metavar="train|val|test|all", help="Default: val, else test, else what the run held out, else all."
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE.json", help="Write a detector's COCO results.")] = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **shared: Any,
) -> None:
    """Score a model on labelled images."""
    report = swinkit.evaluate(model, data, split=split, out=out, overwrite=overwrite, **shared)
    if json:
        output.print_json(report)
    else:
        _show(report)
    output.exit_if_failed(len(report["unreadable"]))


def _show(report: dict[str, Any]) -> None:
    figures = [[name, _cell(value)] for name, value in report.items() if isinstance(value, float)]
    output.print_table([f"split: {report['split']}", output.count(report["images"], "image")], figures)
    output.print_lines("")
    columns = list(next(iter(report["per_class"].values())))  # the first counts the class's images, pixels or objects
    classes = [(name, row) for name, row in report["per_class"].items() if row[columns[0]]]
    if len(classes) > _MAX_ROWS:
        output.print_lines(f"The {_MAX_ROWS} weakest of {len(classes):,} classes (--json gives them all):")
        rank = next(column for column in _RANKS_CLASSES if column in columns)
        classes = sorted(classes, key=lambda item: item[1][rank])[:_MAX_ROWS]
    output.print_table(["class", *columns], [[name, *map(_cell, row.values())] for name, row in classes])


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.1%}"
