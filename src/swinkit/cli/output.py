"""Where text goes: results to standard output; notices, errors and progress to standard error."""

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from swinkit._errors import SwinkitError
from swinkit._log import log
from swinkit._progress import stderr

stdout = Console(markup=False, emoji=False, highlight=False)  # nothing in users' text is read as markup

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """One line that a terminal shows as it is: control characters and undecodable bytes are spelled as escapes."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def print_json(value: Any) -> None:
    _print(json.dumps(value, allow_nan=False) + "\n")


def print_lines(*lines: object) -> None:
    _print("".join(f"{printable(line)}\n" for line in lines))


def _print(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:
        raise  # the reader has had enough, and typer exits quietly
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries the write again at exit
        raise SwinkitError(f"Could not write to standard output: {error.strerror}.") from error


def print_results(results: Iterable[Any], lines: Callable[[Any], list[str]], as_json: bool) -> None:
    """Print each image's result as it comes. A failure has been logged already, and sets the exit status."""
    failed = 0
    for result in results:
        failed += result.error is not None
        if as_json:
            print_json(result.to_dict())
        elif result.error is None:
            print_lines(result.path, *(f"  {line}" for line in lines(result)))
    exit_if_failed(failed)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def large(number: int) -> str:
    if number < 1e5:
        return f"{number:,}"
    return f"{number / 1e9:.1f} G" if number >= 1e9 else f"{number / 1e6:.1f} M"


def exit_if_failed(failed: int) -> None:
    if failed:
        raise SwinkitError(f"{count(failed, 'input')} could not be used.")


def print_table(header: list[str], rows: list[list[Any]]) -> None:
    """The first column holds names, and the others figures."""
    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(Text(printable(name)), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    with stdout.capture() as text:
        stdout.print(table)
    _print(text.get())


def notify(message: object, level: int = logging.INFO) -> None:
    prefix, style = {logging.WARNING: ("warning: ", "yellow"), logging.ERROR: ("error: ", "red")}.get(level, ("", ""))
    # A warning or an error continues only on indented lines, so a file's name cannot pass for another message.
    lines = re.split(r"\n(?=  )" if prefix else "\n", str(message))
    stderr.print(Text.assemble((prefix, style), "\n".join(map(printable, lines))), soft_wrap=True)


class _NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notify(record.getMessage(), record.levelno)


@contextmanager
def show_notices() -> Iterator[None]:
    handler, level = _NoticeHandler(), log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
