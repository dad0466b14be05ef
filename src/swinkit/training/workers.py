"""Starting the processes that read images, also where they cannot be forked.

There, Python has each new process run the user's script again, so a script with no `__main__` guard would start
training in every worker. Workers need the script only if it defines a part of the dataset.
"""

import inspect
import multiprocessing
import os
import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from swinkit._log import log

_GUARD = re.compile(r"""^if\s+__name__\s*==\s*["']__main__["']""", re.MULTILINE)


def plan_workers(workers: int, dataset: Any) -> tuple[int, bool]:
    """How many workers to start, and whether to hide the script from them. `dataset` is the user's object, or None."""
    if not workers or _start_method() == "fork":
        return workers, False
    try:
        if not _refers_to_script(dataset):
            return workers, True
        if _GUARD.search(inspect.getsource(sys.modules["__main__"])):
            return workers, False
        reason = 'it is defined in a script with no `if __name__ == "__main__":`'
    except (pickle.PicklingError, AttributeError, TypeError, OSError):
        reason = "it cannot be pickled, or is defined in a notebook"
    log.warning(f"Images are read in the main process, which may be slow. Workers cannot load the dataset: {reason}.")
    return 0, False


@contextmanager
def script_hidden() -> Iterator[None]:
    """Processes that start inside this do not run the script."""
    script = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _start_method() -> str:
    """A plain `get_start_method()` would lock the choice in. The platform's default is listed first."""
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def _refers_to_script(value: Any) -> bool:
    class Watcher(pickle.Pickler):
        found = False

        def reducer_override(self, part: Any) -> Any:
            self.found |= getattr(part, "__module__", None) == "__main__"
            return NotImplemented

    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        watcher = Watcher(nowhere)
        watcher.dump(value)
    return watcher.found
