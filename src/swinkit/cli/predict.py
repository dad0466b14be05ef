from pathlib import Path
from typing import Annotated, Any

import typer

import swinkit
from swinkit.cli import options, output


@options.with_flags(options.SEGMENTING, options.RUNTIME, options.RUNNING, options.OVERRIDES)
def predict(
    paths: options.Paths,
    model: options.Model = options.DEFAULT_MODEL,
    top_k: Annotated[int | None, typer.Option(min=1, metavar="N", help="Labels for each image. Default: 5.")] = None,
    min_score: Annotated[
        float | None, typer.Option(metavar="X", help="Leave out objects that score less. Default: 0.5.")
    ] = None,
    json: options.Json = False,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a table.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write pictures, and masks.")] = None,
    overwrite: options.Overwrite = False,
    **shared: Any,
) -> None:
    """Label, segment or find the objects in images, by the model's task."""
    from swinkit.inference.streams import start

    files = {"csv": csv, "out": out, "overwrite": overwrite}
    stream = start(swinkit.predict, model, paths, top_k=top_k, min_score=min_score, **files, **shared)
    output.print_results(stream.with_progress(), stream.lines, json)
