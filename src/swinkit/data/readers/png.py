"""PNG files. Those of 16 bits go through imagecodecs, since Pillow keeps only 8 bits of colour or transparency."""

import io
import struct
from dataclasses import replace
from typing import BinaryIO

import numpy as np
from PIL import Image

from swinkit.data.readers.base import Window, check_size
from swinkit.data.readers.pillow import PillowReader, open_with_pillow

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_BIT_DEPTH, _COLOUR_TYPE = 24, 25  # byte offsets in the file
_HAS_COLOUR = 2  # a bit of the colour type
_NEEDED_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"eXIf", b"acTL", b"fcTL", b"fdAT")


class PngReader(PillowReader):
    """Pillow refuses a whole file for a large or faulty colour profile or comment. It is then read without them."""

    formats = ("PNG",)
    suffixes = (".png", ".apng")

    @staticmethod
    def recognises(header: bytes) -> bool:
        return header.startswith(_SIGNATURE)

    def _open(self, file: BinaryIO) -> Image.Image:
        self._file = file
        try:
            return open_with_pillow(file)
        except (ValueError, SyntaxError):
            return open_with_pillow(_without_metadata(file))

    def _load(self) -> Image.Image:
        try:
            return super()._load()
        except (ValueError, SyntaxError):  # metadata may follow the pixels too
            self._image = open_with_pillow(_without_metadata(self._file))
            return super()._load()


class Png16Reader(PngReader):
    @staticmethod
    def recognises(header: bytes) -> bool:
        return header.startswith(_SIGNATURE) and header[_BIT_DEPTH:].startswith(bytes([16]))

    def __init__(self, file: BinaryIO) -> None:
        colour_type = file.read(_COLOUR_TYPE + 1)[_COLOUR_TYPE]
        super().__init__(file)
        has_alpha = self._image.has_transparency_data
        # Not from Pillow's mode, which is RGBA for grey with transparency.
        self.bands = (3 if colour_type & _HAS_COLOUR else 1) + has_alpha
        self.metadata = replace(self.metadata, alpha="straight" if has_alpha else None)

    def read(self, window: Window | None = None, short_side: int | None = None) -> np.ndarray:
        import imagecodecs

        check_size(self.size)
        return self._upright_array(imagecodecs.png_decode(_without_metadata(self._file).getvalue()), window)


def _without_metadata(file: BinaryIO) -> io.BytesIO:
    kept = io.BytesIO()
    file.seek(0)
    kept.write(file.read(len(_SIGNATURE)))
    while len(start := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", start)
        if kind in _NEEDED_CHUNKS:
            kept.write(start + file.read(length + 4))  # and its checksum
        else:
            file.seek(length + 4, io.SEEK_CUR)
        if kind == b"IEND":
            break
    return kept
