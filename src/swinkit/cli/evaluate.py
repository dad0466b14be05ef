from pathlib import Path
from typing import Annotated, Any

import typer

import swinkit
from swinkit.cli import options, output

_MAX_ROWS = 20
_RANKS_ROWS = ("f1", "iou", "box_ap", "r2")


@options.with_flags(options.DATA, options.SEGMENTING, options.RUNTIME, options.RUNNING, options.OVERRIDES)
def evaluate(
    data: options.Data = None,
    model: options.Model = options.DEFAULT_MODEL,
    split: Annotated[
        str | None,
        typer.Option(
            metavar="train|val|test|all", help="Default: val, else test, else what the run held out, else all."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the predictions: a .csv, or a detector's COCO .json.")
    ] = None,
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
    rows = report.get("per_class") or report["per_column"]
    number = "{:.1%}" if "per_class" in report else "{:.4g}"
    figures = [
        [name, number.format(value), " to ".join(map(number.format, report["intervals"].get(name) or ()))]
        for name, value in report.items()
        if isinstance(value, float) and not (name == "top5" and value == 1 and len(rows) <= 5)  # it could not be less
    ]
    output.print_table([f"split: {report['split']}", output.count(report["images"], "image"), "95% interval"], figures)
    output.print_lines("")
    columns = list(next(iter(rows.values())))  # the first counts the class's images, pixels or objects
    shown = [(name, row) for name, row in rows.items() if row[columns[0]]]
    if len(shown) > _MAX_ROWS:
        output.print_lines(f"The {_MAX_ROWS} weakest of {len(shown):,} (--json gives them all):")
        rank = next(column for column in _RANKS_ROWS if column in columns)
        shown = sorted(shown, key=lambda item: item[1][rank] or 0)[:_MAX_ROWS]
    cells = [[name, *(_cell(value, number) for value in row.values())] for name, row in shown]
    output.print_table(["class" if "per_class" in report else "column", *columns], cells)


def _cell(value: float | None, number: str) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else number.format(value)
