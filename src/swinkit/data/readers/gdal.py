"""JPEG 2000 and VRT files, and windows of a TIFF, through rasterio. Memory does not grow with the file."""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from swinkit.data.readers.base import (
    FileReader,
    ImageError,
    ImageReader,
    Metadata,
    Pixels,
    Size,
    Window,
    check_size,
    check_window,
    import_extra,
    path_of,
    size_of,
    without_warnings,
)
from swinkit.data.readers.offline import driver_for, files_behind

MAX_SCENE_PIXELS = 10**11  # of a file that is read by window

_METRES_PER_DEGREE = 111_195  # of a great circle
_OPTIONS = {
    "GDAL_CACHEMAX": 2**26,  # bytes
    # A second defence, behind `files_behind`. curl refuses a proxy of an unknown scheme before it connects.
    "GDAL_VRT_ENABLE_PYTHON": "NO",
    "CPL_VSIL_CURL_ALLOWED_FILENAME": "none",
    "GDAL_HTTP_PROXY": "none://none",
    "GDAL_HTTPS_PROXY": "none://none",
}


class GdalReader(FileReader):
    formats = ("JPEG 2000", "VRT")
    suffixes = (".jp2", ".j2k", ".vrt")

    @staticmethod
    def recognises(header: bytes) -> bool:
        return driver_for(header) in ("JP2OpenJPEG", "VRT")

    def __init__(self, file: BinaryIO) -> None:
        self.path = path_of(file)
        with ExitStack() as stack, environment():
            self._dataset = dataset = stack.enter_context(_open(self.path) if self.path else _open_bytes(file, stack))
            self.size = height, width = dataset.shape
            if height * width > MAX_SCENE_PIXELS:
                raise ImageError(f"it is {width:,} x {height:,} pixels, and the limit is {MAX_SCENE_PIXELS:,}")
            self._dtype = np.result_type(*dataset.dtypes)
            check_size(dataset.block_shapes[0], self._dtype.itemsize)  # GDAL decodes a block whole
            kinds = [kind.name for kind in dataset.colorinterp]
            self._palette = _palette(dataset) if kinds == ["palette"] else None
            self._has_mask = [flag.name for flag in dataset.mask_flag_enums[0]] == ["per_dataset"]
            self.bands = dataset.count if self._palette is None else 3
            bits = dataset.tags(1, ns="IMAGE_STRUCTURE").get("NBITS")
            self.metadata = Metadata(
                alpha="straight" if len(kinds) > 1 and kinds[-1] == "alpha" else None,
                lossy=dataset.driver == "JPEG",
                georeferenced=has_coordinates(dataset) or dataset.nodata is not None,
                nodata=dataset.nodata,
                bits=int(bits) if bits and self._dtype.kind == "u" and self._palette is None else None,
            )
            self._resources = stack.pop_all()

    @property
    def windowed(self) -> bool:
        return True

    def read(self, window: Window | None = None, short_side: int | None = None) -> np.ndarray:
        return self._coloured(self.read_stored(window))

    def read_reduced(self, window: Window | None, size: Size) -> np.ndarray:
        return self._coloured(self.read_stored(window, size))

    def read_raw(self, window: Window | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        return self.read_stored(window), self._palette

    def read_stored(self, window: Window | None, size: Size | None = None) -> np.ndarray:
        """The numbers as stored, (H, W, bands), at `size` or else at the window's."""
        from rasterio.enums import Resampling

        dataset, bounds = self._dataset, self._bounds(window)
        size = size or (window[2:] if window else self.size)
        check_size(size, dataset.count * self._dtype.itemsize)
        values = np.empty((*size, dataset.count), self._dtype)
        options = {"window": bounds, "resampling": Resampling.average if self._palette is None else Resampling.nearest}
        with environment():
            if len(set(dataset.dtypes)) == 1:
                dataset.read(out=np.moveaxis(values, 2, 0), **options)
            else:  # a VRT can stack bands of several types, which rasterio reads only one at a time
                for band in dataset.indexes:
                    values[..., band - 1] = dataset.read(band, out_shape=size, **options)
        return values

    def find_nodata(self, pixels: Pixels, window: Window | None) -> np.ndarray | None:
        is_by_value = self._palette is None and len(set(map(str, self._dataset.nodatavals))) == 1
        if not self._has_mask and (is_by_value or set(self._dataset.nodatavals) == {None}):
            return super().find_nodata(pixels, window)
        return self.read_mask(window, size_of(pixels))

    def read_mask(self, window: Window | None, size: Size) -> np.ndarray:
        """True where GDAL finds no data: (H, W, 1 or bands)."""
        bands = [1] if self._has_mask else self._dataset.indexes
        with environment():
            valid = self._dataset.read_masks(bands, window=self._bounds(window), out_shape=(len(bands), *size))
        return np.moveaxis(valid, 0, 2) == 0

    def close(self) -> None:
        self._resources.close()

    def _bounds(self, window: Window | None) -> tuple[tuple[int, int], tuple[int, int]] | None:
        if window is None:
            return None
        check_window(window, self.size)
        return (window.top, window.top + window.height), (window.left, window.left + window.width)

    def _coloured(self, values: np.ndarray) -> np.ndarray:
        return values if self._palette is None else self._palette[values[..., 0]]


def environment() -> AbstractContextManager[Any]:
    """GDAL's settings. Every call into rasterio belongs inside this."""
    return import_extra("rasterio", "geo", "it needs rasterio").Env(**_OPTIONS)


@contextmanager
def open_dataset(path: str) -> Iterator[Any]:
    """A rasterio dataset that will not reach the network."""
    with environment(), _open(path) as dataset:
        yield dataset


def has_coordinates(dataset: Any) -> bool:
    return bool(dataset.crs or dataset.gcps[0] or dataset.rpcs) or not dataset.transform.is_identity


def is_georeferenced(reader: ImageReader) -> bool:
    """Whether it has map coordinates or a no-data value, or a file beside it that may: a world file or .aux.xml."""
    if reader.metadata.georeferenced or reader.path is None:
        return reader.metadata.georeferenced
    stem, suffix = os.path.splitext(reader.path)  # noqa: PTH122
    kind = suffix[1:].lower()
    endings = (f".{kind[:1]}{kind[-1:]}w", f".{kind}w", ".wld", f"{suffix}.aux.xml")
    return any(os.path.isfile(stem + case) for ending in endings for case in (ending, ending.upper()))  # noqa: PTH113


def has_nodata_sidecar(path: str, header: bytes) -> bool:
    """Whether a GIS program has recorded the image's no-data in a file beside it, which only GDAL reads."""
    has_mask, has_notes = (os.path.isfile(path + ending) for ending in (".msk", ".aux.xml"))  # noqa: PTH113
    if not (has_mask or has_notes) or driver_for(header) is None:
        return False
    return has_mask or b"<NoDataValue" in Path(f"{path}.aux.xml").read_bytes()


def ground_resolution(dataset: Any) -> float | None:
    """The side of a square with a pixel's area on the ground, in metres, at the image's centre. None if unknown."""
    crs, transform = dataset.crs, dataset.transform
    if not crs or transform.is_identity or not (side := math.sqrt(abs(transform.determinant))):
        return None
    north = transform.f + (transform.d * dataset.width + transform.e * dataset.height) / 2
    if crs.is_geographic:
        return side * _METRES_PER_DEGREE * math.sqrt(abs(math.cos(math.radians(north))))
    if crs.to_dict().get("proj") in ("merc", "webmerc"):  # its metres are true only at the equator
        return side / math.cosh(north / 6_378_137)
    return side * crs.units_factor[1]


def _open(path: str) -> Any:
    import rasterio

    file = Path(path).absolute()
    status = file.stat()
    driver = _checked_driver(file, status.st_mtime_ns, status.st_size)
    with without_warnings():  # of an image with no map coordinates
        return rasterio.open(file, driver=driver)


@lru_cache(maxsize=1024)
def _checked_driver(path: Path, *version: int) -> str:
    """Remembered, since a VRT may name thousands of files and is opened for each window that training reads."""
    import rasterio

    files = list(files_behind(path))
    for file, driver in files:
        with without_warnings(), rasterio.open(file, driver=driver) as dataset:
            if dataset.tags(ns="OVERVIEWS"):
                raise ImageError(f"the metadata of {file.name} names another file as its overviews")
    return files[0][1]


def _open_bytes(file: BinaryIO, stack: ExitStack) -> Any:
    import rasterio

    content = file.read()
    if driver_for(content[:1024]) == "VRT":
        raise ImageError("a VRT names other files, so it must be given by its path")
    with without_warnings():
        return stack.enter_context(rasterio.MemoryFile(content)).open(driver="JP2OpenJPEG", OVERVIEW_LEVEL="NONE")


def _palette(dataset: Any) -> np.ndarray:
    colours = dataset.colormap(1)
    palette = np.zeros((max(len(colours), 256), 3), np.uint8)
    palette[list(colours)] = [colour[:3] for colour in colours.values()]
    return palette
