"""An image that stays open, so that a model can take it a window at a time."""

import threading
from contextlib import ExitStack
from functools import cached_property
from importlib.util import find_spec
from typing import Self

from swinkit.data.decoding import Decoder
from swinkit.data.images import Source, locate, name_of, open_reader, reading
from swinkit.data.preprocess import ImageLoader, LoadedImage
from swinkit.data.readers import gdal
from swinkit.data.readers.base import ImageError, Size, Window, check_window
from swinkit.data.resizing import resize
from swinkit.data.scaling import Scale, scaled_planes


class WindowedImage:
    """Its methods raise UnreadableImage, and can be called from several threads. Close it, or use it in a `with`.

    A file that cannot be read by window is decoded once, and kept. Every window of a file is scaled alike.
    If the source is a SceneWindow, that window is the whole image here.
    """

    def __init__(self, source: Source, loader: ImageLoader) -> None:
        self.name, self._loader, self._lock = name_of(source), loader, threading.Lock()
        (image, area), bands = locate(source), loader.preprocessing.bands
        with reading(self.name), ExitStack() as stack:
            self._reader = reader = stack.enter_context(open_reader(image, None if bands else loader.channels))
            self._decoder = Decoder(reader, loader.channels, bands)
            self._area = area or Window(0, 0, *reader.size)
            check_window(self._area, reader.size)
            self._resources = stack.pop_all()
        self.size: Size = self._area[2:]
        self.windowed, self.from_camera, self.lossy = (
            reader.windowed,
            reader.metadata.from_camera,
            reader.metadata.lossy,
        )
        self.is_block = self.size != reader.size
        self._scale: Scale | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._resources.close()

    @cached_property
    def orientation(self) -> int:
        """The EXIF orientation that reading applies."""
        with self._lock, reading(self.name):
            return self._reader.orientation

    @cached_property
    def georeferenced(self) -> bool:
        return gdal.is_georeferenced(self._reader)

    @cached_property
    def ground_resolution(self) -> float | None:
        """Metres in a pixel, if the image has a coordinate system and rasterio is installed."""
        if not (self.georeferenced and self._reader.path and find_spec("rasterio")):
            return None
        with reading(self.name):
            try:
                with gdal.open_dataset(self._reader.path) as dataset:
                    return gdal.ground_resolution(dataset)
            except ImageError:  # a format that GDAL may not open
                return None

    def load(self, window: Window | None = None, size: Size | None = None) -> LoadedImage:
        """A window, or all of the image. With `size` it is resized, and a large one is never held at full size."""
        top, left, height, width = window = window or Window(0, 0, *self.size)
        # GDAL averages down to twice the size, and the model's own filter does the rest.
        coarse = (2 * size[0], 2 * size[1]) if size and 2 * size[0] < height and 2 * size[1] < width else None
        with self._lock, reading(self.name):
            check_window(window, self.size)
            decoded = self._decoder.window(Window(self._area.top + top, self._area.left + left, height, width), coarse)
            self._scale = scale = self._scale or self._loader.scale_for(decoded, self.name)
        planes = scaled_planes(decoded, scale, self._loader.preprocessing)
        if size and size != (height, width):
            planes = (resize(plane, size[::-1], self._loader.preprocessing) for plane in planes)
        return self._loader.assemble(decoded, planes)
