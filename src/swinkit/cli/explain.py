import re
from pathlib import Path
from typing import Annotated, Any

import typer

from swinkit.cli import options, output


def _parse_pixel(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*[,\s]\s*(\d+)\s*", text)
    if not match:
        raise typer.BadParameter(f"{text!r} is not a pixel. Write x and y from the top left, as 320,240.")
    return int(match[1]), int(match[2])


@options.with_runner_options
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
    from swinkit.verbs.explain import explanations

    failed = 0
    for result in explanations(model, paths, label, pixel, out, overwrite, **shared):
        failed += result.error is not None
        if json:
            output.print_json(result.to_dict())
        elif result.error is None:
            lines = (f"{result.score:6.1%}  {result.label}", *result.pictures)
            output.print_lines(result.path, *(f"  {line}" for line in lines))
    output.exit_if_failed(failed)
