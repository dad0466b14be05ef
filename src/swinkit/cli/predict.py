from pathlib import Path
from typing import Annotated, Any

import typer

from swinkit.cli import options, output


@options.with_runner_options
def predict(
    paths: options.Paths,
    model: options.Model = options.DEFAULT_MODEL,
    top_k: Annotated[int | None, typer.Option(min=1, metavar="N", help="Labels for each image. Default: 5.")] = None,
    min_score: Annotated[
        float | None, typer.Option(metavar="X", help="Leave out objects that score less. Default: 0.5.")
    ] = None,
    resize: options.Resize = None,
    tile: options.Tile = None,
    scales: options.Scales = None,
    flip: options.Flip = False,
    json: options.Json = False,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a table.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write pictures, and masks.")] = None,
    overwrite: options.Overwrite = False,
    runtime: options.Runtime = None,
    **shared: Any,
) -> None:
    """Label, segment or find the objects in images, by the model's task."""
    from swinkit.inference.runner import Runner
    from swinkit.inference.streams import tracked
    from swinkit.verbs.predict import check_destinations, predictions, predictor_for

    csv, out = check_destinations(csv, out, overwrite)
    runner = Runner(model, runtime=runtime, **shared)
    predictor = predictor_for(
        runner, top_k=top_k, min_score=min_score, resize=resize, tile=tile, scales=scales, flip=flip
    )
    results = predictions(predictor, paths, csv, out, overwrite)
    failed = 0
    for result in tracked(results, paths, "Predicting", out):
        failed += result.error is not None
        if json:
            output.print_json(result.to_dict())
        elif result.error is None:
            output.print_lines(result.path, *(f"  {line}" for line in predictor.lines(result)))
    output.exit_if_failed(failed)
