from pathlib import Path
from typing import Annotated, Any

import typer

import swinkit
from swinkit.cli import options, output


@options.with_flags(options.MANY_FILES, options.SEGMENTING, options.RUNTIME, options.RUNNING, options.OVERRIDES)
def predict(
    paths: options.OptionalPaths = None,
    model: options.Model = options.DEFAULT_MODEL,
    top_k: Annotated[int | None, typer.Option(min=1, metavar="N", help="Labels for each image. Default: 5.")] = None,
    scores: Annotated[
        bool, typer.Option("--scores", help="Give every class's score. The table gets an id and a column a class.")
    ] = False,
    min_score: Annotated[
        float | None, typer.Option(metavar="X", help="Leave out objects that score less. Default: 0.5.")
    ] = None,
    max_detections: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep only the best N objects of an image. Default: all.")
    ] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="With --out, also write a segmenter's probabilities as a raster.")
    ] = False,
    json: options.Json = False,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a table.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write pictures, and masks.")] = None,
    annotations: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Also write the results as labels that other tools open.")
    ] = None,
    format: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of --annotations: coco, yolo, voc, labelstudio or geojson.")
    ] = None,
    overwrite: options.Overwrite = False,
    distributed: options.Distributed = True,
    **shared: Any,
) -> None:
    """Label, segment or find the objects in images, by the model's task."""
    from swinkit.inference.streams import start

    files = {"csv": csv, "out": out, "annotations": annotations, "format": format, "overwrite": overwrite}
    limits = {"top_k": top_k, "min_score": min_score, "max_detections": max_detections}
    shared |= {"scores": scores, "probabilities": probabilities, "distributed": distributed}
    stream = start(swinkit.predict, model, paths or None, **files, **limits, **shared)
    output.print_results(stream.with_progress(), stream.lines, json)
