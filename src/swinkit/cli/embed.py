from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

import swinkit
from swinkit.cli import options, output


@options.with_flags(options.RUNTIME, options.RUNNING, options.OVERRIDES)
def embed(
    paths: options.Paths,
    out: Annotated[Path, typer.Option(metavar="FILE.npz", help="Where to write the arrays 'paths' and 'vectors'.")],
    model: options.Model = options.DEFAULT_MODEL,
    overwrite: options.Overwrite = False,
    **shared: Any,
) -> None:
    """Write one vector for each image."""
    from swinkit.inference.streams import start

    results = start(swinkit.embed, model, paths, out=out, overwrite=overwrite, **shared).with_progress()
    failed = Counter(result.error is not None for result in results)
    output.notify(f"Wrote {output.count(failed[False], 'vector')} to {out}.")
    output.exit_if_failed(failed[True])
