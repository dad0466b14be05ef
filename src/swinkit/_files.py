"""Writing results so that nothing is lost: whole or not at all, and never over something unasked."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from swinkit._errors import SwinkitError, UsageError


def expand_home(path: str | os.PathLike[str]) -> str:
    """Expand a leading ~. Unlike Path.expanduser, this does not raise on a name such as ~1.jpg."""
    return os.path.expanduser(path)  # noqa: PTH111


def refuse_existing(path: Path, overwrite: bool) -> None:
    if not overwrite and path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise UsageError(f"{path} already exists. Choose another name, or replace it with --overwrite.")


def check_folder(folder: Path, overwrite: bool) -> Path:
    """A folder that results may be written into."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, and out names a folder.")
    refuse_existing(folder, overwrite)
    return folder


@contextmanager
def atomic_path(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """A scratch path at which to make a file or a folder. It becomes `path` if the block ends without an error."""
    refuse_existing(path, overwrite)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".swinkit-", dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            yield draft
            for file in draft.rglob("*") if draft.is_dir() else [draft]:
                if file.is_file():
                    with file.open("rb+") as handle:
                        os.fsync(handle.fileno())
            refuse_existing(path, overwrite)
            if draft.is_dir() and path.is_dir():
                _replace_folder(draft, path)
            else:
                draft.replace(path)
    except OSError as error:
        raise SwinkitError(f"Could not write {path}: {error.strerror or error}.") from error


def _replace_folder(draft: Path, path: Path) -> None:
    """Replace the entries that `draft` has, each in one step. Anything else in the folder is the user's, and stays."""
    for entry in draft.iterdir():
        shutil.move(entry, path / entry.name)
