from pathlib import Path
from typing import Annotated, Any

import typer

import swinkit
from swinkit._errors import SwinkitError
from swinkit.cli import options, output
from swinkit.tasks import TASKS

_MAX_LINES = 200  # of each list or table
_MAX_COPIES = 10


@options.with_flags(options.DATA, {"range": options.Range, "bands": options.Bands, "workers": options.Workers})
def check(
    data: options.Data = None,
    task: Annotated[
        str | None, typer.Option(metavar="|".join(TASKS), help="Default: read from the data's layout.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Also draw some images with their labels.")] = None,
    overwrite: options.Overwrite = False,
    val_fraction: Annotated[
        float | None, typer.Option(metavar="X", help="The share held out where there is no val.")
    ] = None,
    folds: Annotated[int | None, typer.Option(metavar="K", help="Hold out one of this many folds.")] = None,
    fold: Annotated[int | None, typer.Option(metavar="I", help="The fold to hold out.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Chooses the images that are held out.")] = 0,
    strict: Annotated[bool, typer.Option("--strict", help="Also fail if any file is unreadable.")] = False,
    json: options.Json = False,
    **shared: Any,
) -> None:
    """Report what training would read, skip and warn about."""
    report = swinkit.check(
        data,
        task=task,
        out=out,
        overwrite=overwrite,
        val_fraction=val_fraction,
        folds=folds,
        fold=fold,
        seed=seed,
        **shared,
    )
    if json:
        output.print_json(report)
    else:
        _show(report)
    if report["problems"]:
        raise SwinkitError("\n  ".join(["This data cannot be trained on.", *report["problems"]]))
    output.exit_if_failed(len(report["unreadable"]) if strict else 0)


def _show(report: dict[str, Any]) -> None:
    splits, noun = report["splits"], "column" if report["task"] == "regress" else "class"
    counts = {name: [split["per_class"][name] for split in splits.values()] for name in report["classes"]}
    if len(counts) > _MAX_LINES:
        output.print_lines(f"The {_MAX_LINES} with the most images, of {len(counts):,} (--json gives them all):")
        counts = dict(sorted(counts.items(), key=lambda item: -sum(item[1]))[:_MAX_LINES])
    rows = [*counts.items(), ("(all images)", [split["images"] for split in splits.values()])]
    output.print_table([noun, *splits], [[name, *(f"{count:,}" for count in each)] for name, each in rows])
    size = f"{'Columns' if noun == 'column' else 'Classes'}: {len(report['classes']):,}"
    output.print_lines("", f"Task: {report['task']}. {size}. Channels: {report['channels']}.")
    output.print_lines(f"Labels: {report['read']}.")
    _print_some([f"Not used: {what}." for what in report["unused"]])
    _print_some(report["notes"])
    if report["val_held_out"]:
        output.print_lines("The val split is held out from the training images.")
    _print_some(
        [
            f"Band {band} is scaled from {low:g} to {high:g}."
            for band, (low, high) in enumerate(report["ranges"] or (), 1)
        ]
    )
    output.print_lines(f"Unreadable files, which training skips: {len(report['unreadable']):,}")
    _print_some([f"  {item['path']}: {item['error']}" for item in report["unreadable"]])
    output.print_lines(f"Images that lie in more than one split: {len(report['duplicates']):,}")
    _print_some(["  " + " = ".join(map(_with_split, copies[:_MAX_COPIES])) for copies in report["duplicates"]])
    if report["left_out"]:
        output.print_lines(f"Images left out, so that no two splits share any: {len(report['left_out']):,}")
        _print_some([f"  {_with_split(image)}" for image in report["left_out"]])


def _with_split(image: dict[str, str]) -> str:
    return f"{image['path']} ({image['split']})"


def _print_some(lines: list[str]) -> None:
    output.print_lines(*lines[:_MAX_LINES])
    if len(lines) > _MAX_LINES:
        output.print_lines(f"  ...and {len(lines) - _MAX_LINES:,} more (--json gives them all)")
