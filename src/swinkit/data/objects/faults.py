"""Counting what is wrong in a data set's annotations. A few faulty entries are skipped, and many are an error."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from swinkit._errors import SwinkitError
from swinkit._log import log

# A split whose faulty entries exceed both this count and this share is probably in another format.
_FEW, _SMALL_SHARE = 5, 0.1


class Notice(NamedTuple):
    text: str  # what was found, and what was done about it
    cases: int
    first: str


@contextmanager
def locate_errors(file: Path, entry: str = "") -> Iterator[None]:
    """Turns a ValueError, which says what is wrong, into an error that also says where."""
    try:
        yield
    except ValueError as error:
        raise SwinkitError(f"{file}{', ' if entry else ''}{entry}: {error}.") from None


class Faults:
    def __init__(self) -> None:
        self._notices: dict[str, Notice] = {}
        self._entries: Counter[tuple[str, str]] = Counter()  # by kind and split, as are the next two
        self._faulty: Counter[tuple[str, str]] = Counter()
        self._first: dict[tuple[str, str], str] = {}

    def warn(self, text: str, where: object) -> None:
        """`report` logs each text once, with its count and its first case."""
        notice = self._notices.get(text) or Notice(text, 0, str(where))
        self._notices[text] = Notice(text, notice.cases + 1, notice.first)

    @contextmanager
    def skipping(self, kind: str, where: object, split: str) -> Iterator[None]:
        """Reads one entry, and passes over it if that fails. `kind` is a plural, such as "objects"."""
        self._entries[kind, split] += 1
        try:
            yield
            return
        except (ValueError, RecursionError) as error:
            case = f"{where}: {error}"
        except OSError as error:
            case = f"{where}: {error.strerror}"
        except SwinkitError as error:  # it names its file
            case = str(error).removesuffix(".")
        self.warn(f"{kind[0].upper()}{kind[1:]} that cannot be read are left out", case)
        self.count(kind, case, split)

    def count(self, kind: str, case: str, split: str) -> None:
        """An entry that is faulty, even if it could be mended."""
        self._faulty[kind, split] += 1
        self._first.setdefault((kind, split), case)

    def report(self) -> tuple[Notice, ...]:
        for (kind, split), faulty in self._faulty.items():
            entries, among = max(self._entries[kind, split], faulty), f" for {split}" * (split != "all")
            is_alone = not any(self._entries[key] > self._faulty[key] for key in self._entries if key[0] == kind)
            if faulty > max(_FEW, _SMALL_SHARE * entries) or faulty > max(1, entries / 2) or is_alone:
                raise SwinkitError(
                    f"{self._first[kind, split]}. Too many of the {kind}{among} are faulty to pass over: "
                    f"{faulty:,} of {entries:,}."
                )
        for text, cases, first in self._notices.values():
            log.warning(f"{text}: {first}{f' (and {cases - 1:,} more)' if cases > 1 else ''}.")
        return tuple(self._notices.values())
