from pathlib import Path
from typing import Annotated, Any

import typer

from swinkit.cli import options, output


@options.with_load_overrides
def predict(
    paths: options.Paths,
    model: options.Model = options.DEFAULT_MODEL,
    top_k: Annotated[int | None, typer.Option(min=1, metavar="N", help="Labels for each image. Default: 5.")] = None,
    json: options.Json = False,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a table, one row an image.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write each picture with its labels.")] = None,
    overwrite: options.Overwrite = False,
    size: options.Size = None,
    range: options.Range = None,
    batch_size: options.BatchSize = None,
    device: options.Device = None,
    precision: options.Precision = None,
    workers: options.Workers = None,
    **overrides: Any,
) -> None:
    """Name what is in images."""
    from swinkit._inference import Runner, tracked
    from swinkit._predict import check_destinations, predictions
    from swinkit.tasks.classify.results import leading

    csv, out = check_destinations(csv, out, overwrite)
    shared = {"batch_size": batch_size, "device": device, "precision": precision, "workers": workers, **overrides}
    runner = Runner(model, size=size, range=range, **shared)
    results = predictions(runner, paths, top_k=top_k, csv=csv, out=out, overwrite=overwrite)
    failed = 0
    for result in tracked(results, paths, "Predicting", out):
        failed += result.error is not None
        if json:
            output.print_json(result.to_dict())
        elif result.labels:
            labels = result.labels if top_k else leading(result.labels)
            output.print_lines(result.path, *(f"  {label.score:6.1%}  {label.label}" for label in labels))
    output.exit_if_failed(failed)
