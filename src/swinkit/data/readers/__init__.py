"""One reader for each family of image files. To add one, write its file and list it in READERS."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import BinaryIO

from swinkit.data.readers.base import HEADER_BYTES, FileReader, ImageError, ImageReader, path_of
from swinkit.data.readers.dicom import DicomReader
from swinkit.data.readers.gdal import GdalReader, has_nodata_sidecar
from swinkit.data.readers.heic import HeicReader
from swinkit.data.readers.pillow import PillowReader
from swinkit.data.readers.png import Png16Reader, PngReader
from swinkit.data.readers.tiff import TiffReader

# The first one that recognises a file's header reads it. A DICOM file may begin with a TIFF's header.
READERS: tuple[type[FileReader], ...] = (
    DicomReader,
    HeicReader,
    GdalReader,
    TiffReader,
    Png16Reader,
    PngReader,
    PillowReader,
)


@contextmanager
def open_file(file: BinaryIO) -> Iterator[ImageReader]:
    """The reader of a file that was opened by its path, or of bytes in memory."""
    if not (header := file.read(HEADER_BYTES)):
        raise ImageError("the file is empty")
    file.seek(0)
    reader = next((reader for reader in READERS if reader.recognises(header)), None)
    if reader is None:
        *others, last = dict.fromkeys(name for reader in reversed(READERS) for name in reader.formats)
        raise ImageError(f"it is not a {', '.join(others)} or {last} image")
    with closing(reader(file)) as image:
        image.path = path_of(file)
        if image.path and has_nodata_sidecar(image.path, header) and image.orientation == 1:
            with closing(GdalReader(file)) as with_sidecars:
                yield with_sidecars
        else:
            yield image
