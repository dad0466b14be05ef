"""The results of an unfinished run, kept on disk so that it can be resumed.

A journal is JSON lines: the run's settings, then one result a line. Lines are only ever appended, so a kill or a full
disk can spoil only the last. Each result's key is a hash of its input's path, size and modification time.
"""

import base64
import hashlib
import json
import os
import sys
import tempfile
import zlib
from array import array
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

import numpy as np
from pydantic import ConfigDict, TypeAdapter

from swinkit._errors import SwinkitError, UsageError
from swinkit._files import write_errors
from swinkit.data.stream import Input

R = TypeVar("R")

_HEADER = b'{"settings": '
_KEY = slice(len('{"key": "'), len('{"key": "') + 16)  # where a line holds it


def key_of(item: Input) -> int:
    """Changes when the file does. 0 for an image in memory, which cannot be recognised again."""
    if item.path is None:
        return 0
    stamp = None
    with suppress(OSError, ValueError):  # reading the file will say what is wrong
        status = os.stat(item.path)  # noqa: PTH116 (a Path for each of a million files is slow)
        stamp = status.st_size, status.st_mtime_ns
    return int.from_bytes(hashlib.blake2b(ascii((item.path, item.name, stamp)).encode(), digest_size=8).digest())


class Journal(Generic[R]):
    """Iterating gives this run's results, in the order in which they were added or reused."""

    def __init__(self, file: IO[bytes], name: str | Path, result_type: type[R]) -> None:
        self._file, self._name = file, name
        # Inside a list, since pydantic takes no config for a dataclass itself.
        self._adapter = TypeAdapter(list[result_type], config=ConfigDict(arbitrary_types_allowed=True))  # type: ignore[valid-type]
        self._order = array("q")  # where each of this run's results starts
        self._old_keys, self._old_offsets = np.empty(0, np.uint64), np.empty(0, np.int64)
        self._end = 0
        self.can_resume = file.seek(0, os.SEEK_END) > 0  # whether it holds any result that a later run could use

    @property
    def earlier_results(self) -> int:
        return len(self._old_keys)

    def start(self, settings: Mapping[str, Any]) -> None:
        self._truncate(0)
        self.can_resume = False
        self._append({"settings": settings})

    def resume(self, settings: Mapping[str, Any]) -> None:
        """Index the stopped run's results, unless its settings were different."""
        self._file.seek(0)
        header = self._file.readline()
        if not header.endswith(b"\n") and _HEADER.startswith(header[: len(_HEADER)]):  # it stopped before any work
            return self.start(settings)
        self._check_settings(header, json.loads(json.dumps(settings, default=_encode)))
        keys, offsets, end = array("Q"), array("q"), len(header)
        for line in self._file:
            if line.endswith(b"\n"):
                with suppress(ValueError, OverflowError):  # a power cut can leave rubbish
                    keys.append(int(line[_KEY], 16))
                    offsets.append(end)
                end += len(line)
        self._truncate(end)
        order = np.argsort(keys, kind="stable")
        self._old_keys, self._old_offsets = np.asarray(keys)[order], np.asarray(offsets)[order]

    def find(self, key: int) -> tuple[int, R] | None:
        """The stopped run's latest result for an input, and its place for `reuse`."""
        at = int(self._old_keys.searchsorted(np.uint64(key), "right")) - 1
        if at >= 0 and self._old_keys[at] == key:
            with suppress(ValueError, KeyError, TypeError, RecursionError, zlib.error):  # a damaged one is done again
                return (offset := int(self._old_offsets[at])), self._read(offset)
        return None

    def reuse(self, offset: int) -> None:
        self._order.append(offset)

    def add(self, key: int, result: Any) -> None:
        self._order.append(self._end)
        self._append({"key": f"{key:016x}", "result": result})
        self.can_resume |= bool(key) and result.error is None

    def __iter__(self) -> Iterator[R]:
        return map(self._read, self._order)

    def _check_settings(self, header: bytes, settings: dict[str, Any]) -> None:
        try:
            before = dict(json.loads(header)["settings"])
        except (ValueError, KeyError, TypeError, RecursionError):
            raise SwinkitError(f"{self._name} is damaged, or not swinkit's. Delete it to start again.") from None
        for name in {**settings, **before}:
            if (old := before.get(name)) != (new := settings.get(name)):
                difference = "another model" if name == "model" else f"{name} {_show(old)}, and this has {_show(new)}"
                raise UsageError(
                    f"The run in {self._name} had {difference}. "
                    "Resume it as it was started, or start again with --overwrite in place of --resume."
                )

    def _read(self, offset: int) -> R:
        self._file.seek(offset)
        record = json.loads(self._file.readline(), object_hook=_decode)
        return self._adapter.validate_python([record["result"]])[0]

    def _append(self, record: Mapping[str, Any]) -> None:
        line = json.dumps(record, default=_encode).encode() + b"\n"
        with write_errors(self._name):
            self._file.seek(self._end)
            self._file.write(line)
            self._file.flush()
        self._end += len(line)

    def _truncate(self, size: int) -> None:
        with write_errors(self._name):
            self._end = self._file.truncate(size)


@contextmanager
def open_journal(path: Path | None, result_type: type[R]) -> Iterator[Journal[R]]:
    """The file stays only if the block fails and there is something to resume. With no path, it is a temporary one."""
    name = path or tempfile.gettempdir()
    with write_errors(name):
        is_new_folder = path is not None and not path.parent.exists()
        file = _open_locked(path) if path else tempfile.TemporaryFile()  # noqa: SIM115 (closing may fail)
    journal = Journal(file, name, result_type)
    try:
        yield journal
        journal.can_resume = False
    finally:
        with suppress(OSError):  # on a full disk, closing tries the failed write again
            file.close()
        if path and not journal.can_resume:
            path.unlink(missing_ok=True)
            if is_new_folder and not any(path.parent.iterdir()):
                path.parent.rmdir()


def _open_locked(path: Path) -> IO[bytes]:
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a+b")
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise UsageError(f"Another run is writing {path}. Wait for it, or choose another name.") from None
        except OSError:
            pass  # some cluster file systems have no locks
    return file


def _show(setting: Any) -> str:
    return "unset" if setting is None else str(setting)


def _encode(value: Any) -> Any:
    """What JSON has no form for."""
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value) if field.init}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bytes):
        return {"__bytes__": [base64.b64encode(value).decode()]}
    if not isinstance(value, np.ndarray):
        raise TypeError(f"A result holds only plain values and arrays, not a {type(value).__name__}.")
    level = 0 if value.dtype.kind == "f" else 1  # masks shrink a hundredfold, and floats hardly at all
    return {"__array__": [value.dtype.str, value.shape, zlib.compress(value.tobytes(), level)]}


def _decode(record: dict[str, Any]) -> Any:
    match record:
        case {"__bytes__": [text]}:
            return base64.b64decode(text)
        case {"__array__": [dtype, shape, data]}:
            return np.frombuffer(zlib.decompress(data), dtype).reshape(shape).copy()
    return record
