"""The one logger that all notices and warnings go to. Users configure it by its name."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("swinkit")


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
