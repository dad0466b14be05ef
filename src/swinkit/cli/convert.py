from pathlib import Path
from typing import Annotated, Any

import typer

import swinkit
from swinkit.cli import options


@options.with_flags(options.OVERRIDES)
def convert(
    to: Annotated[
        str,
        typer.Option(
            "--to",
            metavar="LAYOUT",
            help="swinkit, official, timm, torchvision, transformers or openmmlab.",
        ),
    ],
    out: Annotated[
        Path,
        typer.Option(
            "--out",
            metavar="PATH",
            help="A folder for swinkit and transformers, a file for the others; timm takes either.",
        ),
    ],
    model: options.Model = options.DEFAULT_MODEL,
    size: options.Size = None,
    overwrite: options.Overwrite = False,
    **overrides: Any,
) -> None:
    """Write a model in another library's layout, or in ours."""
    swinkit.convert(model, out, to=to, size=size, overwrite=overwrite, **overrides)
