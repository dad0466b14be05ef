from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from swinkit.cli import options, output


@options.with_load_overrides
def embed(
    paths: options.Paths,
    out: Annotated[Path, typer.Option(metavar="FILE.npz", help="Where to write the arrays 'paths' and 'vectors'.")],
    model: options.Model = options.DEFAULT_MODEL,
    overwrite: options.Overwrite = False,
    size: options.Size = None,
    range: options.Range = None,
    batch_size: options.BatchSize = None,
    device: options.Device = None,
    precision: options.Precision = None,
    runtime: options.Runtime = None,
    workers: options.Workers = None,
    **overrides: Any,
) -> None:
    """Write one vector for each image."""
    from swinkit._embed import check_destination, embeddings, saving
    from swinkit._inference import tracked
    from swinkit.tasks.runner import Runner

    out = check_destination(out, overwrite)
    shared = {
        "batch_size": batch_size,
        "device": device,
        "precision": precision,
        "runtime": runtime,
        "workers": workers,
        **overrides,
    }
    runner = Runner(model, size=size, range=range, **shared)
    results = tracked(saving(embeddings(runner, paths), out, overwrite), paths, "Embedding")
    failed = Counter(result.error is not None for result in results)
    output.notify(f"Wrote {output.count(failed[False], 'vector')} to {out}.")
    output.exit_if_failed(failed[True])
