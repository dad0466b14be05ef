"""Progress bars, drawn on standard error and only in a terminal."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

T = TypeVar("T")

# Notices share this console, so that they appear above a bar. Nothing in users' text is read as markup.
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)


def with_progress(items: Iterable[T], total: int | None, description: str) -> Iterator[T]:
    if not stderr.is_terminal:
        yield from items
        return
    columns = (description, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    # Rich would move standard output to this console, which is right only if both are the terminal.
    with Progress(*columns, console=stderr, transient=True, redirect_stdout=sys.stdout.isatty()) as progress:
        task = progress.add_task(description, total=total)
        for item in items:
            yield item
            progress.advance(task)
