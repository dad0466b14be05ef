import re
from pathlib import Path
from typing import Annotated, Any

import typer

import swinkit
from swinkit.cli import options, output


def _parse_pixel(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*[,\s]\s*(\d+)\s*", text)
    if not match:
        raise typer.BadParameter(f"{text!r} is not a pixel. Write x and y from the top left, as 320,240.")
    return int(match[1]), int(match[2])


@options.with_flags(options.RUNNING, options.OVERRIDES)
def explain(
    paths: options.Paths,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the pictures.")],
    model: options.Model = options.DEFAULT_MODEL,
    label: Annotated[
        str | None, typer.Option(metavar="CLASS", help="A name, a synset or an index. Default: each image's best.")
    ] = None,
    pixel: Annotated[
        Any, typer.Option(parser=_parse_pixel, metavar="X,Y", help="Also show what this pixel attends to in a Swin.")
    ] = None,
    json: options.Json = False,
    overwrite: options.Overwrite = False,
    **shared: Any,
) -> None:
    """Draw heat maps of where a classifier looked."""
    from swinkit.inference.streams import start

    stream = start(swinkit.explain, model, paths, label=label, pixel=pixel, out=out, overwrite=overwrite, **shared)
    output.print_results(stream.with_progress(), stream.lines, json)
