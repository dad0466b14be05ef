"""Georeferencing through rasterio: converting between pixels and map coordinates, and writing GeoTIFFs."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from swinkit._errors import SwinkitError
from swinkit.data.images import open_image, reading
from swinkit.data.readers import gdal
from swinkit.data.readers.base import ImageError, Size, Window, without_warnings
from swinkit.data.readers.orientation import Steps, steps_for

LONGITUDE_LATITUDE = "OGC:CRS84"  # GeoJSON's coordinates
RASTER_TILE = 256

WriteWindow = Callable[[slice, slice, np.ndarray], None]  # takes rows, columns and their (bands, H, W) values


@dataclass(frozen=True)
class Georeference:
    profile: dict[str, Any]  # rasterio's crs, transform, gcps and rpcs, where the file has them

    @property
    def crs(self) -> Any:
        """The coordinate system that its pixels map to, or None if the file does not say."""
        return self.profile.get("crs") if self._mapping != "rpcs" else LONGITUDE_LATITUDE

    @property
    def is_located(self) -> bool:
        """Whether its pixels have a place on the Earth. A world file alone does not name its coordinate system."""
        crs = self._mapping and self.crs
        return crs == LONGITUDE_LATITUDE or bool(crs and (crs.is_geographic or crs.is_projected))

    @property
    def _mapping(self) -> str | None:
        return next((name for name in ("transform", "gcps", "rpcs") if name in self.profile), None)

    def to_map(self, shapes: Any, crs: Any = LONGITUDE_LATITUDE) -> Any:
        """Shapes in pixels, from the image's corner, as shapes in `crs`."""

        def convert(transformer: Any, x: np.ndarray, y: np.ndarray) -> Any:
            east, north = transformer.xy(y, x, self._heights(x), offset="ul")
            return _reproject(east, north, self.crs, crs)

        return self._convert(shapes, convert)

    def to_pixels(self, shapes: Any, crs: Any = LONGITUDE_LATITUDE) -> Any:
        """The inverse of `to_map`. A `crs` of None is the image's own."""

        def convert(transformer: Any, x: np.ndarray, y: np.ndarray) -> Any:
            return transformer.rowcol(*_reproject(x, y, crs, self.crs), self._heights(x), op=np.positive)[::-1]

        return self._convert(shapes, convert)

    def _convert(self, shapes: Any, convert: Callable[[Any, np.ndarray, np.ndarray], Any]) -> Any:
        """Shapes are returned unchanged if the image has no map coordinates."""
        if self._mapping is None or not shapely.count_coordinates(shapes):
            return shapes
        with gdal.environment():
            from rasterio.transform import get_transformer

            with get_transformer(self.profile[self._mapping])() as transformer:
                return shapely.transform(shapes, lambda points: np.column_stack(convert(transformer, *points.T)))

    def _heights(self, points: np.ndarray) -> np.ndarray:
        """RPCs need the ground's height at each point, so the mean height that they state is used."""
        return np.full(len(points), self.profile["rpcs"].height_off if self._mapping == "rpcs" else 0.0)


def _reproject(x: Any, y: Any, source: Any, target: Any) -> Any:
    from rasterio.warp import transform

    if not source or not target or source == target:
        return x, y
    try:
        return transform(source, target, x, y)
    except Exception as error:  # GDAL's errors have no public class
        raise SwinkitError(f"Coordinates in {source} cannot be converted to {target}: {error}") from error


def read_georeference(path: str) -> Georeference | None:
    """None for an image with neither map coordinates nor a no-data value. Raises UnreadableImage."""
    with open_image(path) as reader:
        if not gdal.is_georeferenced(reader):
            return None
        with gdal.open_dataset(path) as dataset:
            points, points_crs = dataset.gcps
            transform = None if dataset.transform.is_identity else dataset.transform
            found = {"crs": dataset.crs or points_crs, "transform": transform, "gcps": points, "rpcs": dataset.rpcs}
            if not (profile := {name: value for name, value in found.items() if value}) and dataset.nodata is None:
                return None
            if steps_for(reader.orientation) != Steps() or dataset.shape != reader.size:
                raise ImageError("it is stored turned or reshaped, so results would not fit its map coordinates")
    return Georeference(profile)


def has_data(path: str, windows: Sequence[Window]) -> list[bool]:
    """For each window, whether the file marks any of a sample of its pixels as valid. Raises UnreadableImage."""
    if read_georeference(path) is None:
        return [True] * len(windows)
    with reading(path), gdal.open_dataset(path) as dataset:
        bounds = (((top, top + height), (left, left + width)) for top, left, height, width in windows)
        return [bool(dataset.read_masks(window=each, out_shape=(dataset.count, 64, 64)).any()) for each in bounds]


@contextmanager
def raster_writer(
    path: Path,
    size: Size,
    georeference: Georeference | None,
    dtype: np.dtype,
    nodata: float,
    *,
    band_names: Sequence[str] = ("",),
    colours: Mapping[int, tuple[int, int, int]] | None = None,
) -> Iterator[WriteWindow]:
    """A compressed GeoTIFF, written by windows. Those that are whole tiles of RASTER_TILE are written only once."""
    layout = {"driver": "GTiff", "compress": "deflate", "bigtiff": "if_safer", "count": len(band_names)}
    layout |= {"tiled": True, "blockxsize": RASTER_TILE, "blockysize": RASTER_TILE, "height": size[0], "width": size[1]}
    layout |= {"predictor": 3, "zlevel": 1, "interleave": "band"} if dtype.kind == "f" else {}
    failures: list[OSError] = []

    class File(io.FileIO):
        """GDAL can meet a full disk without raising, so it writes through Python."""

        def write(self, data: Any) -> int:
            rest = memoryview(data).cast("B")
            try:
                while rest and not failures:
                    rest = rest[super().write(rest) :]
            except OSError as error:
                failures.append(error)
            return len(data)

    def write(rows: slice, columns: slice, values: np.ndarray) -> None:
        dataset.write(values, window=((rows.start, rows.stop), (columns.start, columns.stop)))
        if failures:
            raise failures[0]

    with gdal.environment():
        import rasterio

        try:
            with without_warnings():  # of a raster with no map coordinates
                profile = layout | (georeference.profile if georeference else {})
                dataset = rasterio.open(path, "w", dtype=dtype, nodata=nodata, opener=File, **profile)
            with dataset:
                dataset.descriptions = band_names
                if colours:
                    dataset.write_colormap(1, colours)
                yield write
        finally:
            if failures:
                raise failures[0]
