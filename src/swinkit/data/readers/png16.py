"""16-bit PNG files, through imagecodecs. Pillow would keep only 8 bits of those with colour or transparency."""

from typing import BinaryIO

import numpy as np

from swinkit.data.readers.base import Metadata, Window, check_size
from swinkit.data.readers.pillow import PillowReader

_BIT_DEPTH, _COLOUR_TYPE = 24, 25  # byte offsets in the file
_HAS_COLOUR = 2  # a bit of the colour type


class Png16Reader(PillowReader):
    @staticmethod
    def recognises(header: bytes) -> bool:
        return header.startswith(b"\x89PNG") and header[_BIT_DEPTH:].startswith(bytes([16]))

    def __init__(self, file: BinaryIO) -> None:
        self._file, colour_type = file, file.read(_COLOUR_TYPE + 1)[_COLOUR_TYPE]
        super().__init__(file)
        has_alpha = self._image.has_transparency_data
        # Not from Pillow's mode, which is RGBA for grey with transparency.
        self.bands = (3 if colour_type & _HAS_COLOUR else 1) + has_alpha
        self.metadata = Metadata(alpha="straight" if has_alpha else None)

    def read(self, window: Window | None = None, short_side: int | None = None) -> np.ndarray:
        import imagecodecs

        check_size(self.size)
        self._file.seek(0)
        return self._upright_array(imagecodecs.png_decode(self._file.read()), window)
