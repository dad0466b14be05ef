"""Where an image lies on the Earth and which of its pixels hold no data, read and written by rasterio."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from swinkit.data.images import UnreadableImage, open_image
from swinkit.data.readers.orientation import Steps, steps_for

_ROWS_PER_READ = 512


@dataclass(frozen=True)
class Georeference:
    """An image's georeference and no-data mask."""

    profile: dict[str, Any]  # rasterio's crs, transform, gcps and rpcs, where the file has them
    missing: np.ndarray | None  # (H, W), true where no band has data


def read_georeference(path: str, size: tuple[int, int], channels: int) -> Georeference | None:
    """The georeference of an image that was decoded at `size` for a model with `channels`; None if it has none."""
    with open_image(path) as reader:
        if not (reader.metadata.georeferenced or _has_sidecar(Path(path))):
            return None
        orientation = reader.orientation
    try:
        import rasterio
    except ImportError:
        reason = "it has map coordinates or a no-data value; to keep them, pip install 'swinkit[geo]'"
        raise UnreadableImage(path, reason) from None
    try:
        with _gdal_env(), rasterio.open(Path(path).absolute()) as dataset:
            georeference = Georeference(_profile(dataset), _nodata_mask(dataset, channels))
            is_reoriented = steps_for(orientation) != Steps() or dataset.shape != size
            if not georeference.profile and dataset.nodata is None:
                return None
    except (rasterio.errors.RasterioError, ValueError) as error:
        raise UnreadableImage(path, f"its map coordinates cannot be read ({error})") from error
    if is_reoriented:
        raise UnreadableImage(path, "it is stored turned or reshaped, so a mask would not fit its map coordinates")
    return georeference


def write_geotiff(
    path: Path, band: np.ndarray, georeference: Georeference, nodata: int, colours: Mapping[int, tuple[int, int, int]]
) -> None:
    import rasterio

    layout = {"driver": "GTiff", "compress": "deflate", "tiled": True, "count": 1, "dtype": band.dtype}
    # In memory first, since GDAL reports a full disk without raising.
    with _gdal_env(), rasterio.MemoryFile() as file:
        with file.open(
            height=band.shape[0], width=band.shape[1], nodata=nodata, **layout, **georeference.profile
        ) as dataset:
            dataset.write_colormap(1, colours)
            dataset.write(band, 1)
        path.write_bytes(file.getbuffer())


@contextmanager
def _gdal_env() -> Iterator[None]:
    import rasterio

    with rasterio.Env(GDAL_CACHEMAX=2**26), warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        warnings.simplefilter("ignore", rasterio.errors.NodataShadowWarning)
        yield


def _has_sidecar(path: Path) -> bool:
    """Whether a world file or GDAL's sidecar lies beside it: a.tfw, a.tifw, a.wld or a.tif.aux.xml."""
    kind = path.suffix[1:].lower()
    endings = (f".{kind[:1]}{kind[-1:]}w", f".{kind}w", ".wld", f"{path.suffix}.aux.xml")
    names = {path.stem + case for ending in endings for case in (ending, ending.upper())}
    return any(os.path.isfile(path.with_name(name)) for name in names)  # noqa: PTH113 (Path.is_file can raise)


def _profile(dataset: Any) -> dict[str, Any]:
    points, points_crs = dataset.gcps
    transform = None if dataset.transform.is_identity else dataset.transform
    found = {"crs": dataset.crs or points_crs, "transform": transform, "gcps": points, "rpcs": dataset.rpcs}
    return {name: value for name, value in found.items() if value}


def _nodata_mask(dataset: Any, channels: int) -> np.ndarray | None:
    """Where no band has data. rasterio's `dataset_mask` would take any fourth band after RGB for transparency."""
    from rasterio.enums import MaskFlags

    bands = list(dataset.indexes)
    if dataset.colorinterp[-1].name == "alpha" and dataset.count > 1:
        if dataset.count != channels:
            bands.pop()
        elif MaskFlags.alpha in dataset.mask_flag_enums[0]:
            return None  # the band marked as transparency is data to this model
    missing = np.empty(dataset.shape, bool)
    for top in range(0, dataset.height, _ROWS_PER_READ):
        window = ((top, min(top + _ROWS_PER_READ, dataset.height)), (0, dataset.width))
        known = dataset.read_masks(bands, window=window) > 0
        if dataset.dtypes[0].startswith("float"):
            known &= np.isfinite(dataset.read(bands, window=window))
        missing[top : top + _ROWS_PER_READ] = ~known.any(0)
    return missing if missing.any() else None
