from pathlib import Path
from typing import Annotated, Any

import typer

import swinkit
from swinkit.cli import options, output
from swinkit.tasks import TASKS


@options.with_flags(options.DATA, {"range": options.Range, "bands": options.Bands, "workers": options.Workers})
def check(
    data: options.Data,
    task: Annotated[
        str | None, typer.Option(metavar="|".join(TASKS), help="Default: read from the data's layout.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Also draw some images with their labels.")] = None,
    overwrite: options.Overwrite = False,
    val_fraction: Annotated[
        float | None, typer.Option(metavar="X", help="The share held out where there is no val.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Chooses the images that are held out.")] = 0,
    json: options.Json = False,
    **shared: Any,
) -> None:
    """Report what training would read, skip and warn about."""
    report = swinkit.check(
        data, task=task, out=out, overwrite=overwrite, val_fraction=val_fraction, seed=seed, **shared
    )
    if json:
        output.print_json(report)
    else:
        _show(report)
    output.exit_if_failed(len(report["unreadable"]))


def _show(report: dict[str, Any]) -> None:
    splits = report["splits"]
    rows = [[name, *(f"{split['per_class'][name]:,}" for split in splits.values())] for name in report["classes"]]
    rows.append(["(all images)", *(f"{split['images']:,}" for split in splits.values())])
    output.print_table(["class", *splits], rows)
    output.print_lines(
        "", f"Task: {report['task']}. Classes: {len(report['classes']):,}. Channels: {report['channels']}."
    )
    output.print_lines(*report["notes"])
    if report["val_held_out"]:
        output.print_lines("The data has no val split, so that one is held out from it.")
    for band, (low, high) in enumerate(report["ranges"] or (), 1):
        output.print_lines(f"Band {band} is scaled from {low:g} to {high:g}.")
    output.print_lines(f"Unreadable files, which training skips: {len(report['unreadable']):,}")
    output.print_lines(*(f"  {item['path']}: {item['error']}" for item in report["unreadable"]))
    output.print_lines(f"Images that lie in more than one split: {len(report['duplicates']):,}")
    for copies in report["duplicates"]:
        output.print_lines("  " + " = ".join(f"{copy['path']} ({copy['split']})" for copy in copies))
