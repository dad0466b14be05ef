"""Writing results so that nothing is lost: whole or not at all, and never over something unasked."""

import errno
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from swinkit._errors import SwinkitError, UsageError

_DRAFT_PREFIX = ".swinkit-"
_MAX_NAME_BYTES = 230  # file systems allow 255, and a result's name adds a suffix to its image's
_DISK_FAILURES = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO}


class NotWritten(SwinkitError):
    """One file could not be written, and others still may be. A full or failing disk is a plain SwinkitError."""

    @property
    def reason(self) -> str:
        """In the form of a result's `error`."""
        return str(self).replace("Could not", "could not", 1).removesuffix(".")


class AlreadyExists(NotWritten, UsageError):
    pass


def expand_home(path: str | os.PathLike[str]) -> str:
    """Expand a leading ~. Unlike Path.expanduser, this does not raise on a name such as ~1.jpg."""
    return os.path.expanduser(path)  # noqa: PTH111


def shorten_name(name: str) -> str:
    """A file name that leaves room for a suffix. One that is cut gets a hash of the whole, and so stays unique."""
    if len(encoded := os.fsencode(name)) <= _MAX_NAME_BYTES:
        return name
    return f"{encoded[: _MAX_NAME_BYTES - 9].decode(errors='ignore')}-{zlib.crc32(encoded):08x}"


def is_pipe_or_device(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


@contextmanager
def write_errors(path: str | Path) -> Iterator[None]:
    """Raise the block's OSError as a failure to write `path`."""
    try:
        yield
    except OSError as error:
        kind = SwinkitError if error.errno in _DISK_FAILURES else NotWritten
        raise kind(f"Could not write {path}: {error.strerror or error}.") from error


def refuse_existing(path: Path, overwrite: bool) -> None:
    """Raise unless `path` may be written. Call it before long work, too."""
    with write_errors(path):
        if is_pipe_or_device(path):
            return
        if not overwrite and path.exists() and not (path.is_dir() and not any(path.iterdir())):
            raise AlreadyExists(f"{path} already exists. Choose another name, or replace it with --overwrite.")
        above = next((folder for folder in path.parents if folder.exists()), None)
        if above and not above.is_dir():
            raise NotWritten(f"Could not write {path}: {above} is a file, not a folder.")


def check_folder(folder: Path, overwrite: bool) -> Path:
    """A folder that results may be written into."""
    with write_errors(folder):
        if folder.exists() and not folder.is_dir():
            raise UsageError(f"{folder} is a file, and out names a folder.")
    refuse_existing(folder, overwrite)
    return folder


@contextmanager
def atomic_path(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """A scratch path at which to make a file or a folder. It becomes `path` if the block ends without an error.

    A symbolic link stays, and its target is replaced. A pipe or a device is sent the finished file.
    """
    refuse_existing(path, overwrite)
    with write_errors(path):
        if is_pipe_or_device(path):
            with tempfile.TemporaryDirectory() as scratch:
                yield (draft := Path(scratch, path.name))
                with draft.open("rb") as finished, path.open("wb") as pipe:
                    shutil.copyfileobj(finished, pipe)
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_draft_prefix(target), dir=target.parent) as scratch:
            yield (draft := Path(scratch, path.name or target.name))
            for file in draft.rglob("*") if draft.is_dir() else [draft]:
                if file.is_file():
                    with file.open("rb+") as handle:
                        os.fsync(handle.fileno())
            refuse_existing(path, overwrite)
            if draft.is_dir() and target.is_dir():
                _replace_folder(draft, target)
                return
            if draft.is_file() and target.is_file():  # a private file stays private
                shutil.copymode(target, draft)
            draft.replace(target)


def remove_drafts(path: Path) -> None:
    """Delete the scratch folders that a killed process left for `path`, and for the files inside it."""
    target = Path(os.path.realpath(path))
    for scratch in [*target.parent.glob(f"{_draft_prefix(target)}*"), *target.rglob(f"{_DRAFT_PREFIX}*")]:
        shutil.rmtree(scratch, ignore_errors=True)


def _draft_prefix(path: Path) -> str:
    return f"{_DRAFT_PREFIX}{zlib.crc32(os.fsencode(path.name)):08x}-"


def _replace_folder(draft: Path, path: Path) -> None:
    """Replace the entries that `draft` has, each in one step. Anything else in the folder is the user's, and stays."""
    for entry in draft.iterdir():
        if entry.is_dir() and (path / entry.name).is_dir():
            _replace_folder(entry, path / entry.name)
        else:
            shutil.move(entry, path / entry.name)
