from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

import swinkit
from swinkit.cli import options, output


@options.with_flags(options.MANY_FILES, options.RUNTIME, options.RUNNING, options.OVERRIDES)
def embed(
    out: Annotated[Path, typer.Option(metavar="FILE.npz", help="Where to write the arrays 'paths' and 'vectors'.")],
    paths: options.OptionalPaths = None,
    model: options.Model = options.DEFAULT_MODEL,
    overwrite: options.Overwrite = False,
    distributed: options.Distributed = True,
    **shared: Any,
) -> None:
    """Write one vector for each image."""
    from swinkit.inference.streams import start

    stream = start(swinkit.embed, model, paths or None, out=out, overwrite=overwrite, distributed=distributed, **shared)
    failed = Counter(result.error is not None for result in stream.with_progress())
    if failed:  # under torchrun, only the first process has results
        output.notify(f"Wrote {output.count(failed[False], 'vector')} to {out}.")
    output.exit_if_failed(failed[True])
