"""One reader for each family of image files. To add one, write its file and list it in READERS."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from swinkit.data.readers.base import HEADER_BYTES, FileReader, ImageError, ImageReader
from swinkit.data.readers.pillow import PillowReader
from swinkit.data.readers.png16 import Png16Reader
from swinkit.data.readers.tiff import TiffReader

# The first one that recognises a file's header reads it.
READERS: tuple[type[FileReader], ...] = (
    TiffReader,
    Png16Reader,
    PillowReader,
)


@contextmanager
def open_file(path: str | os.PathLike[str]) -> Iterator[ImageReader]:
    with Path(path).open("rb") as file:
        if not (header := file.read(HEADER_BYTES)):
            raise ImageError("the file is empty")
        file.seek(0)
        reader = next((reader for reader in READERS if reader.recognises(header)), None)
        if reader is None:
            *others, last = dict.fromkeys(name for reader in reversed(READERS) for name in reader.formats)
            raise ImageError(f"it is not a {', '.join(others)} or {last} image")
        with closing(reader(file)) as image:
            yield image
