import os
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

import swinkit
from swinkit.cli import options, output


def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Run folders, finished or not.")],
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as top1 or loss. Default: the first run's.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Plot the curves: a PNG, SVG or PDF file.")] = None,
    json: options.Json = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Set runs side by side: score, parameters, multiply-adds, time and curves."""
    report = swinkit.compare(runs, metric=metric, out=out, overwrite=overwrite)
    if json:
        output.print_json(report)
        return
    splits = ["val", "test"] if any(run["test"] is not None for run in report["runs"]) else ["val"]
    header = ["run", "epochs", *(f"{split} {report['metric']}" for split in splits), "parameters", "mult-adds", "time"]
    # The folders that all runs share are left out, for room.
    shared = os.path.commonprefix([Path(run["run"]).parent.parts for run in report["runs"]])  # noqa: RUF071 (of parts)
    output.print_table(header, [_cells(run, splits, len(shared)) for run in report["runs"]])
    output.print_lines(f"Wrote {report['plot']}." if report["plot"] else "Add --out curves.png to plot the curves.")


def _cells(run: dict[str, Any], splits: list[str], skipped: int) -> list[Any]:
    scores = (_score(run[split], run[f"{split}_interval"]) for split in splits)
    costs = (output.large(run[name]) for name in ("parameters", "multiply_adds"))
    name = Path(*Path(run["run"]).parts[skipped:])
    return [name, run["epochs"], *scores, *costs, timedelta(seconds=round(run["seconds"]))]


def _score(value: float | None, interval: list[float] | None) -> str:
    """The interval is shown by its longer side, for room."""
    if value is None:
        return "n/a"
    return f"{value:.4f} ±{max(value - interval[0], interval[1] - value):.2g}" if interval else f"{value:.4f}"
