"""Errors that a user can mend. The command line prints them as one line, with no traceback."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class SwinkitError(Exception):
    """An input could not be used. The message names it and says what to do. Exit status 1."""


class UsageError(SwinkitError, ValueError):
    """An option or a name is wrong. Exit status 2."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error about a mistyped name; empty when nothing is close."""
    close = get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def quote_some(names: Sequence[str]) -> str:
    """The first few names in quotes, and a count of the rest."""
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
