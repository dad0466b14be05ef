"""The one logger that all notices and warnings go to. Users configure it by its name."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("swinkit")


def _escape_surrogates(record: logging.LogRecord) -> bool:
    """A file's name or a label may hold some, and no handler could write them."""
    record.msg = str(record.msg).encode(errors="backslashreplace").decode()
    return True


log.addFilter(_escape_surrogates)


@contextmanager
def muted() -> Iterator[None]:
    """Drop what this thread logs."""
    thread = threading.get_ident()

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(is_from_another_thread)
    try:
        yield
    finally:
        log.removeFilter(is_from_another_thread)
