from typing import Annotated, Any

import typer

from swinkit.cli import options, output

_MOST_ROWS = 20
_COLUMNS = ("precision", "recall", "f1", "auroc")


@options.with_load_overrides
def evaluate(
    data: options.Data,
    model: options.Model = options.DEFAULT_MODEL,
    split: Annotated[
        str | None,
        typer.Option(
            metavar="train|val|test|all", help="Default: val, else test, else what the run held out, else all."
        ),
    ] = None,
    json: options.Json = False,
    size: options.Size = None,
    range: options.Range = None,
    batch_size: options.BatchSize = None,
    device: options.Device = None,
    precision: options.Precision = None,
    workers: options.Workers = None,
    **overrides: Any,
) -> None:
    """Score a model on labelled images."""
    from swinkit._evaluate import evaluate

    shared = {"batch_size": batch_size, "device": device, "precision": precision, "workers": workers, **overrides}
    report = evaluate(model, data, split=split, size=size, range=range, **shared)
    if json:
        output.print_json(report)
    else:
        _show(report)
    output.exit_if_failed(len(report["unreadable"]))


def _show(report: dict[str, Any]) -> None:
    figures = [[name, _percent(value)] for name, value in report.items() if isinstance(value, float)]
    output.print_table([f"split: {report['split']}", output.count(report["images"], "image")], figures)
    output.print_lines("")
    classes = [(name, row) for name, row in report["per_class"].items() if row["images"]]
    if len(classes) > _MOST_ROWS:
        output.print_lines(f"The {_MOST_ROWS} weakest of {len(classes):,} classes (--json gives them all):")
        classes = sorted(classes, key=lambda item: item[1]["f1"])[:_MOST_ROWS]
    rows = [[name, f"{row['images']:,}", *(_percent(row[column]) for column in _COLUMNS)] for name, row in classes]
    output.print_table(["class", "images", *_COLUMNS], rows)


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"
