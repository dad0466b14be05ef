"""An image of any size to a mask of classes, without ever holding every class's score for all of it."""

import inspect
import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import groupby
from typing import cast

import torch
from torch import Tensor

from swinkit._errors import SwinkitError, UsageError
from swinkit.data.readers.base import MAX_PIXELS, Size
from swinkit.data.tensors import normalize, resize_image
from swinkit.inference.runner import NOT_FINITE
from swinkit.models import Preprocessing
from swinkit.models.heads.base import SegmentationNetwork
from swinkit.models.network import Network
from swinkit.models.preprocessing import MAX_SIDE
from swinkit.tasks.segment.tiles import AxisResizer, BlendedStrip

WHOLE_CROPS = 4  # a Swin sees an image whole up to this many times the area of its training crop
MIN_TILE, MAX_SCALE = 32, 4
MAX_BUFFERED_SCORES = 2**27  # the floats that the bands of one image may hold; a wider image is done in strips
BLOCK_SCORES = {"cpu": 2**20, "other": 2**25}  # the floats resized at once: a CPU wants them in its cache


class SegmentationError(SwinkitError):
    """Why one image gets no mask. The message does not name the image."""


class Segmenter:
    """Runs a model that is in eval mode, on the model's device and under the caller's autocast.

    `resize` replaces the preprocessing's, and 0 keeps each image's resolution. `tile` is the side of the tiles that
    every larger image is cut into, and 0 never cuts. With several `scales` or `flip`, probabilities are averaged.
    `batch_size` counts tiles.
    """

    def __init__(
        self,
        model: Network,
        preprocessing: Preprocessing | None = None,
        *,
        resize: int | None = None,
        tile: int | None = None,
        scales: float | Sequence[float] | None = None,
        flip: bool = False,
        batch_size: int = 1,
    ) -> None:
        for name, side in (("resize", resize), ("tile", tile)):
            if side is not None and not (type(side) is int and (side == 0 or MIN_TILE <= side <= MAX_SIDE)):
                raise UsageError(f"{name} takes 0, or a side from {MIN_TILE} to {MAX_SIDE:,} pixels, not {side!r}.")
        self.scales = (scales,) if isinstance(scales, int | float) else tuple(scales or (1.0,))
        if not all(0 < scale <= MAX_SCALE for scale in self.scales):
            raise UsageError(f"Each scale is a factor above 0 and at most {MAX_SCALE}, not {self.scales}.")
        self.fixed_size: Size | None = getattr(model, "fixed_size", None)
        if self.fixed_size and tile is not None and not 0 < tile <= min(self.fixed_size):
            raise UsageError(f"This file was exported for tiles of at most {min(self.fixed_size)} pixels, not {tile}.")
        self.model, self.preprocessing = model, preprocessing or model.preprocessing
        self.resize = self.preprocessing.resize if resize is None else resize
        self.tile, self.flip, self.batch_size = tile, flip, batch_size
        last = model.classifiers()[0] if isinstance(model, SegmentationNetwork) else None  # it may have been replaced
        self.classes: int = getattr(last, "out_channels", model.config.num_classes)
        if self.classes == 1:
            raise UsageError("A model of one class gives it to every pixel. Count the background as a class too.")
        like = next(model.parameters(), torch.empty(0))
        self.device, self.dtype = like.device, like.dtype
        # Where the model allows it, tiles are blended before they are upsampled, while they are 16 times smaller.
        is_coarse = isinstance(model, SegmentationNetwork) and "coarse" in inspect.signature(model.forward).parameters
        stride = cast(SegmentationNetwork, model).pyramid.strides[0] if is_coarse else 1
        self.stride = int(stride) if stride == int(stride) else 1

    @torch.no_grad()
    def __call__(self, image: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """The mask of a (C, H, W) image, which is uint8 or from 0 to 1, at `size` or else at the image's.

        It is on the CPU, as uint8, or as int32 beyond 256 classes.
        """
        height, width = size or image.shape[1:]
        mask = torch.empty(height, width, dtype=torch.uint8 if self.classes <= 256 else torch.int32)
        for views, rows, columns in self._blocks(image, height, width):
            mask[rows, columns] = _best(views, rows, columns)
        return mask

    @torch.no_grad()
    def scores(self, image: Tensor, size: Sequence[int] | None = None) -> Iterator[tuple[slice, slice, Tensor]]:
        """Block by block, the mask's rows and columns and their (rows, columns, classes) logits, on the device."""
        for views, rows, columns in self._blocks(image, *(size or image.shape[1:])):
            yield rows, columns, _combined(views, rows, columns)

    def score_tiles(self, image: Tensor, mirrored: bool, rows: slice, spans: list[slice]) -> Iterator[Tensor]:
        """The logits of a row of tiles, whose bounds count cells of `stride` pixels."""
        row = image[:, rows.start * self.stride : rows.stop * self.stride]
        tiles = (row[..., span.start * self.stride : span.stop * self.stride] for span in spans)
        for _, alike in groupby(tiles, lambda tile: tile.shape):  # the last tile may end within a cell
            group = list(alike)
            for batch in _parts(slice(0, len(group)), self.batch_size):
                yield from self._logits(torch.stack(group[batch]), mirrored)

    def _blocks(self, image: Tensor, height: int, width: int) -> Iterator[tuple[list["_View"], slice, slice]]:
        views = self._views(image, (height, width))
        side = max(math.isqrt(BLOCK_SCORES.get(self.device.type, BLOCK_SCORES["other"]) // self.classes), 1)
        for strip in _parts(slice(0, width), self._strip_width(views, width)):
            for view in views:
                view.start(strip)
            for rows in _parts(slice(0, height), side):
                for columns in _parts(strip, side):
                    yield views, rows, columns

    def _logits(self, tiles: Tensor, mirrored: bool) -> Tensor:
        x = normalize(tiles.to(self.device), self.preprocessing).to(self.dtype)
        x = x.flip(3) if mirrored else x
        logits = (self.model(x, coarse=True) if self.stride > 1 else self.model(x)).float()
        if not logits.sum().isfinite():
            raise SegmentationError(NOT_FINITE)
        return (logits.flip(3) if mirrored else logits).permute(0, 2, 3, 1)

    def _views(self, image: Tensor, size: Size) -> list["_View"]:
        height, width = image.shape[1:]
        factor = self.resize / min(height, width) if self.resize else 1
        if height * width * (factor * max(self.scales)) ** 2 > MAX_PIXELS:
            raise SegmentationError(f"once resized it would have over {MAX_PIXELS:,} pixels; try --resize 0")
        tile, views = self._tile(round(height * factor) * round(width * factor)), []
        for scale in self.scales:
            shape = tuple(max(round(side * factor * scale), 1) for side in (height, width))
            scaled = resize_image(image, shape, self.preprocessing.interpolation)
            views += [_View(self, scaled, tile, mirrored, size) for mirrored in (False, True)[: 1 + self.flip]]
        return views

    def _tile(self, area: int) -> Size | None:
        if self.tile is not None:
            return (self.tile, self.tile) if self.tile else None
        crop = self.preprocessing.size
        always_tiled = self.model.config.backbone.prefers_training_size
        return self.fixed_size or (crop if always_tiled or area > WHOLE_CROPS * math.prod(crop) else None)

    def _strip_width(self, views: list["_View"], width: int) -> int:
        """Tiles on a border between strips run twice, so a strip is never less than two tiles wide."""
        scores = sum(view.tile[0] * view.shape[1] for view in views) * self.classes
        most = max(view.shape[1] // (2 * view.tile[1]) for view in views)
        return math.ceil(width / max(min(math.ceil(scores / MAX_BUFFERED_SCORES), most), 1))


class _View:
    """The logits of an image at one scale, mirrored or not. `shape` and `tile` count cells of `stride` pixels."""

    def __init__(self, owner: Segmenter, image: Tensor, tile: Size | None, mirrored: bool, size: Size) -> None:
        self.score = partial(owner.score_tiles, image, mirrored)
        rows, columns, *most = (-(-side // owner.stride) for side in (*image.shape[1:], *(tile or image.shape[1:])))
        self.shape, self.tile = (rows, columns), (min(most[0], rows), min(most[1], columns))
        self.down, self.across = AxisResizer(rows, size[0], owner.device), AxisResizer(columns, size[1], owner.device)

    def start(self, strip: slice) -> None:
        self.band = BlendedStrip(self.score, self.shape, self.tile, self.across.source(strip))

    def cells(self, rows: slice, columns: slice) -> Tensor:
        """The logits that this block of the mask is made from."""
        source, left = self.across.source(columns), self.band.columns.start
        return self.band.read(self.down.source(rows))[:, source.start - left : source.stop - left]

    def stretch(self, cells: Tensor, rows: slice, columns: slice) -> Tensor:
        return self.down(self.across(cells, 1, columns), 0, rows)


def _combined(views: list[_View], rows: slice, columns: slice) -> Tensor:
    """A block's logits: one view's own, or the logarithm of several views' mean probability."""
    each = (view.stretch(view.cells(rows, columns), rows, columns) for view in views)
    if len(views) == 1:
        return next(each)
    total = reduce(Tensor.add_, (logits.softmax(2) for logits in each))
    return total.div_(len(views)).clamp_(min=1e-30).log_()


def _best(views: list[_View], rows: slice, columns: slice) -> Tensor:
    """The likeliest class of each pixel in a block."""
    if len(views) > 1:
        return _combined(views, rows, columns).max(2).indices
    cells = views[0].cells(rows, columns)
    # A class that scores below another in every cell cannot win after interpolation, so it is not resized.
    leader = cells[..., cells.sum((0, 1)).argmax(), None]
    candidates = ((cells - leader).amax((0, 1)) >= 0).nonzero()[:, 0]
    return candidates[views[0].stretch(cells[..., candidates], rows, columns).max(2).indices]


def _parts(span: slice, length: int) -> Iterator[slice]:
    return (slice(start, min(start + length, span.stop)) for start in range(span.start, span.stop, length))
