"""Maps, and stand-in models whose right answers are known."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn

from swinkit.models import DenseConfig, Network, Preprocessing, SwinConfig
from swinkit.models.scale import TrainingScale

UTM = "EPSG:32633"


def write_map(path, pixels, metres=0.5, corner=(5e5, 5e6), **profile):
    """A GeoTIFF of (H, W) or (H, W, bands) pixels."""
    rasterio = pytest.importorskip("rasterio")
    bands = np.moveaxis(np.atleast_3d(pixels), 2, 0)
    layout = dict(zip(("count", "height", "width"), bands.shape, strict=True), dtype=bands.dtype)
    place = {"crs": UTM, "transform": rasterio.Affine(metres, 0, corner[0], 0, -metres, corner[1])}
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(path, "w", **layout | place | profile) as dataset:
        dataset.write(bands)
    return path


def trained_on(kind, size=(64, 64), factor=1.0, metres=None):
    ground = metres and (metres / factor,) * 2
    return TrainingScale(kind=kind, typical_size=size, largest_size=size, factor=factor, ground_resolution=ground)


def ground_with(boxes, size):
    """Dark ground with bright rectangles, each given as left, top, right and bottom."""
    pixels = np.full((*size, 3), 20, np.uint8)
    for left, top, right, bottom in boxes:
        pixels[top:bottom, left:right] = 250
    return pixels


class BlobFinder(Network):
    """A perfect detector of bright regions that are 4 pixels across or more, with a limit as the real ones have."""

    task = "detect"

    def __init__(self, scale=None, size=(64, 64), masks=False, limit=100):
        backbone = SwinConfig().headless()
        fields = {"image_size": size, "in_channels": 3, "num_classes": 1, "max_detections": limit, "masks": masks}
        super().__init__(SimpleNamespace(backbone=backbone, scales_with_input=False, **fields))
        self.labels, self.inputs, self.unused = ("roof",), [], torch.nn.Parameter(torch.zeros(1))
        self.preprocessing = Preprocessing(
            size=size, resize=None, interpolation="bilinear", mean=(0,) * 3, std=(1,) * 3, scale=scale
        )
        self.eval()

    def forward(self, x, *, min_score=0.05, paste, max_detections=None):
        self.inputs += [tuple(x.shape[2:])] * len(x)
        return [self.find(image[0].numpy() > 0.53, max_detections or self.config.max_detections) for image in x]

    def find(self, bright, limit):
        regions, _ = ndimage.label(bright)
        parts = [(at, regions[at] == index) for index, at in enumerate(ndimage.find_objects(regions), 1)]
        parts = [(at, inside) for at, inside in parts if min(inside.shape) >= 4][:limit]
        boxes = torch.tensor([(x.start, y.start, x.stop, y.stop) for (y, x), _ in parts]).view(-1, 4).float()
        found = {"boxes": boxes, "scores": torch.full((len(parts),), 0.9), "labels": torch.zeros(len(parts), dtype=int)}
        if self.config.masks:
            found["masks"] = torch.zeros(len(parts), 128, 128)
            for mask, (_, inside) in zip(found["masks"], parts, strict=True):
                mask[:] = torch.nn.functional.interpolate(
                    torch.tensor(inside)[None, None].float(), 128, mode="bilinear"
                )
        return found


class Brightest(Network):
    """A pixel's class is its brightest band, counted from `first`, so each test knows the right mask."""

    task = "segment"

    def __init__(self, bands=3, classes=None, first=0, **attributes):
        backbone = SwinConfig(in_channels=bands).headless()
        super().__init__(DenseConfig(backbone=backbone, num_classes=classes or bands))
        self.preprocessing = Preprocessing(size=(32, 32), resize=None, mean=(0,) * bands, std=(1,) * bands)
        self.conv = nn.Conv2d(bands, classes or bands, 1, bias=False)
        self.conv.weight.data = torch.eye(classes or bands, bands).roll(first, 0)[..., None, None]
        self.__dict__.update(attributes)
        self.eval()

    def forward(self, x):
        return self.conv(x)


def bright_bands(bands=3, dtype=np.uint8, size=(70, 110)):
    """An image, and the brightest band of each pixel."""
    truth = np.random.default_rng(0).integers(bands, size=(size[0] // 10, size[1] // 10)).repeat(10, 0).repeat(10, 1)
    white = 1 if dtype is np.float32 else np.iinfo(dtype).max
    return ((0.2 + 0.7 * np.eye(bands)[truth]) * white).astype(dtype), truth
