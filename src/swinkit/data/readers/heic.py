"""HEIC photos, through pillow-heif."""

from typing import BinaryIO

from PIL import Image

from swinkit.data.readers.base import import_extra
from swinkit.data.readers.pillow import PillowReader

_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx"}


class HeicReader(PillowReader):
    formats = ("HEIC",)
    suffixes = (".heic", ".heif", ".hif")

    @staticmethod
    def recognises(header: bytes) -> bool:
        """AVIF has the same container, so the brands that the first box lists decide."""
        box = header[: int.from_bytes(header[:4])]
        return header[4:8] == b"ftyp" and any(box[start : start + 4] in _BRANDS for start in range(8, len(box), 4))

    def _open(self, file: BinaryIO) -> Image.Image:
        """The plug-in is not registered with Pillow, which would change the caller's own `Image.open`."""
        return import_extra("pillow_heif", "heic", "it is a HEIC file").HeifImageFile(file)
