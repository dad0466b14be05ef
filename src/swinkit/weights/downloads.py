"""Published checkpoints that are plain files on a web server. Each is downloaded once, into Hugging Face's cache."""

import zlib
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from urllib.error import URLError
from urllib.request import urlopen

from swinkit._errors import SwinkitError
from swinkit._files import atomic_path, remove_drafts, write_errors
from swinkit._log import log, muted
from swinkit._progress import with_progress
from swinkit.weights import sources
from swinkit.weights.checkpoint import Unusable

_CHUNK = 2**20
_TIMEOUT = 60  # seconds with no answer


def fetch(url: str) -> Path:
    """The cached file. It is there only once it is whole, and has been read as a checkpoint."""
    from huggingface_hub import constants
    from huggingface_hub.utils import WeakFileLock

    path = Path(constants.HF_ASSETS_CACHE, "swinkit", f"{zlib.crc32(url.encode()):08x}-{url.rpartition('/')[2]}")
    if path.is_file():
        return path
    if constants.HF_HUB_OFFLINE:
        raise _failure(url, path, "HF_HUB_OFFLINE is set")
    with write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with WeakFileLock(f"{path}.lock"):  # under torchrun every process asks at once
            if not path.is_file():
                remove_drafts(path)
                _download(url, path)
    return path


def _download(url: str, path: Path) -> None:
    log.info(f"Downloading {url}")
    with atomic_path(path) as draft:
        try:
            with draft.open("wb") as file:
                file.writelines(_chunks(url))
            with muted():
                sources.read_tensors(draft)  # a network's login page is no checkpoint
        except Unusable as error:
            raise _failure(url, path, str(error).removesuffix(".")) from error


def _chunks(url: str) -> Iterator[bytes]:
    """A failure here is Unusable, which tells it from the OSError of a full disk."""
    try:
        with urlopen(url, timeout=_TIMEOUT) as response:
            total = response.length and -(-response.length // _CHUNK)
            yield from with_progress(iter(lambda: response.read(_CHUNK), b""), total, "Downloading, in MB")
            if response.length:  # what is left of the length that the server stated
                raise Unusable("the connection closed early")
    except (OSError, HTTPException) as error:
        raise Unusable(str(error.reason if type(error) is URLError else error)) from error


def _failure(url: str, path: Path, cause: str) -> SwinkitError:
    return SwinkitError(
        f"Could not download {url} ({cause}). Try again, or fetch it elsewhere and give its path or copy it to {path}."
    )
