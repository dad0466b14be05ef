from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from swinkit.cli import options, output


@options.with_runner_options
def embed(
    paths: options.Paths,
    out: Annotated[Path, typer.Option(metavar="FILE.npz", help="Where to write the arrays 'paths' and 'vectors'.")],
    model: options.Model = options.DEFAULT_MODEL,
    overwrite: options.Overwrite = False,
    runtime: options.Runtime = None,
    **shared: Any,
) -> None:
    """Write one vector for each image."""
    from swinkit.inference.runner import Runner
    from swinkit.inference.streams import tracked
    from swinkit.verbs.embed import check_destination, embeddings, saving

    out = check_destination(out, overwrite)
    runner = Runner(model, runtime=runtime, **shared)
    results = tracked(saving(embeddings(runner, paths), out, overwrite), paths, "Embedding")
    failed = Counter(result.error is not None for result in results)
    output.notify(f"Wrote {output.count(failed[False], 'vector')} to {out}.")
    output.exit_if_failed(failed[True])
