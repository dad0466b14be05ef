"""`swinkit.predict`."""

import csv as csv_format
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from swinkit._errors import UsageError
from swinkit._files import atomic_path, refuse_existing
from swinkit._inference import Model, Runner, completed, tracked
from swinkit.data.files import IMAGE_SUFFIXES, at_home
from swinkit.data.stream import Images, expand
from swinkit.tasks.classify.results import Classification, Labeller

PICTURE_SIDE = 640


def predict(
    model: Model,
    images: Images,
    *,
    top_k: int | None = None,
    csv: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    size: int | Sequence[int] | None = None,
    range: Sequence[float] | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    workers: int | None = None,
    **overrides: Any,
) -> Iterator[Classification]:
    """Give one result for each image, in order, as the batches are done.

    `model` is a model, or whatever `load` takes, with its `overrides`. `images` is a file, a folder, a PIL image, an
    array, or an iterable of those. An image that cannot be read gives a result with an `error`.
    `csv` names a table to write and `out` a folder for pictures. With either, all the work is done before returning.
    """
    table, folder = check_destinations(csv, out, overwrite)
    runner = Runner(
        model,
        size=size,
        range=range,
        batch_size=batch_size,
        device=device,
        precision=precision,
        workers=workers,
        **overrides,
    )
    results = predictions(runner, images, top_k=top_k, csv=table, out=folder, overwrite=overwrite)
    return completed(tracked(results, images, "Predicting", folder)) if table or folder else results


def check_destinations(
    csv: str | os.PathLike[str] | None, out: str | os.PathLike[str] | None, overwrite: bool
) -> tuple[Path | None, Path | None]:
    table, folder = (Path(at_home(path)) if path is not None else None for path in (csv, out))
    if table and (table.is_dir() or table.suffix.lower() in IMAGE_SUFFIXES):  # as `--csv *.jpg` would give
        raise UsageError(f"csv names the table to write, and {table} is a folder or an image.")
    if folder and folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, and out names a folder.")
    for path in filter(None, (table, folder)):
        refuse_existing(path, overwrite)
    return table, folder


def predictions(
    runner: Runner, images: Images, *, top_k: int | None, csv: Path | None, out: Path | None, overwrite: bool
) -> Iterator[Classification]:
    """Check the options now, and do the work as the results are taken."""
    task = Labeller(runner.model, top_k)

    def results() -> Iterator[Classification]:
        with ExitStack() as files:
            write_row = files.enter_context(_table(csv, task.header(), overwrite)) if csv else None
            for output in runner.run(runner.model, expand(images, out), PICTURE_SIDE if out else None):
                result = task.result(output.input.path, output.values, output.error)
                if write_row:
                    write_row(task.row(result))
                if out and output.thumbnail:
                    with atomic_path(out / f"{output.input.name}.png", overwrite) as draft:
                        task.draw(result, output.thumbnail).save(draft, compress_level=1)
                yield result

    return results()


@contextmanager
def _table(path: Path, header: list[str], overwrite: bool) -> Iterator[Callable[[list[Any]], None]]:
    # The byte-order mark tells Excel that this is UTF-8.
    with (
        atomic_path(path, overwrite) as draft,
        draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv_format.writer(file)
        writer.writerow(header)
        yield lambda row: writer.writerow(map(_not_a_formula, row))


def _not_a_formula(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) and not re.fullmatch(r"[+-][\d.]+", cell)
    return f"'{cell}" if is_formula else cell
