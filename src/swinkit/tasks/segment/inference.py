"""An image of any size to a mask of classes, without ever holding every class's score for all of it."""

import inspect
import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import groupby, islice, product
from typing import cast

import numpy as np
import torch
from torch import Tensor

from swinkit._errors import UsageError
from swinkit.data.geo import RASTER_TILE
from swinkit.data.readers.base import Size
from swinkit.data.scenes import OpenImage, Scene, TensorImage
from swinkit.data.tensors import normalize
from swinkit.inference.runner import NOT_FINITE
from swinkit.models import Preprocessing
from swinkit.models.heads.base import SegmentationNetwork
from swinkit.models.network import Network
from swinkit.tasks.scale import MAX_SCALE, InferenceError, ScaleChooser
from swinkit.tasks.segment.masks import NO_DATA, MaskWindow
from swinkit.tasks.segment.tiles import AxisResizer, BlendedStrip

MAX_BUFFERED_SCORES = 2**26  # logits held at once for one image; a wider image is done in vertical strips
BLOCK_SCORES = {"cpu": 2**20, "other": 2**25}  # the floats resized at once: a CPU wants them in its cache


def usual_factor(preprocessing: Preprocessing, size: Size) -> float:
    """By which training scales an image of this size."""
    factor = preprocessing.resize / min(size) if preprocessing.resize else 1.0
    return min(factor, preprocessing.max_side / max(size)) if preprocessing.max_side else factor


def usual_size(preprocessing: Preprocessing, size: Size, factor: float | None = None) -> Size:
    """An image's size once it is scaled, by default as in training."""
    factor = factor or usual_factor(preprocessing, size)
    return preprocessing.round_side(size[0] * factor), preprocessing.round_side(size[1] * factor)


class Segmenter:
    """Runs a model that is in eval mode, on the model's device and under the caller's autocast.

    `resize` and `tile` are as in `ScaleChooser`. With several `scales` or `flip`, probabilities are averaged.
    `batch_size` counts tiles. A tensor is (C, H, W), as uint8 or from 0 to 1, and has no tags to choose its scale
    by, so it is scaled as in training. The methods raise InferenceError.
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
        self.model, self.preprocessing = model, preprocessing or model.preprocessing
        usual = partial(usual_factor, self.preprocessing)
        self.chooser = ScaleChooser(model, self.preprocessing, usual, resize=resize, tile=tile)
        self.scales = (scales,) if isinstance(scales, int | float) else tuple(scales or (1.0,))
        if not all(0 < scale <= MAX_SCALE for scale in self.scales):
            raise UsageError(f"Each scale is a factor above 0 and at most {MAX_SCALE}, not {self.scales}.")
        self.flip, self.batch_size = flip, batch_size
        last = model.classifiers()[0] if isinstance(model, SegmentationNetwork) else None  # it may have been replaced
        self.classes: int = getattr(last, "out_channels", model.config.num_classes)
        if self.classes == 1:
            raise UsageError("A model of one class gives it to every pixel. Count the background as a class too.")
        like = next(model.parameters(), torch.empty(0))
        self.device, self.dtype = like.device, like.dtype
        # Where the model allows it, tiles are blended before they are upsampled, while they are 16 times smaller.
        is_coarse = isinstance(model, SegmentationNetwork) and "coarse" in inspect.signature(model.forward).parameters
        stride = cast(SegmentationNetwork, model).pyramid.strides[0] if is_coarse else 1
        stride = getattr(model, "coarse_stride", None) or stride  # an exported file's
        self.stride = int(stride) if stride == int(stride) else 1
        self._block_side = max(math.isqrt(BLOCK_SCORES.get(self.device.type, BLOCK_SCORES["other"]) // self.classes), 1)

    @torch.no_grad()
    def __call__(self, image: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """The mask at `size` or else at the image's, on the CPU, as uint8, or as int32 beyond 256 classes."""
        scene = Scene(TensorImage(image), self.preprocessing)
        mask = torch.empty(*(size or scene.size), dtype=torch.uint8 if self.classes <= 256 else torch.int32)
        views = self._views(scene, self.chooser.choose(scene.size).factor, mask.shape)
        for rows, columns in self._blocks(views, mask.shape):
            mask[rows, columns] = _best(views, rows, columns)
        return mask

    @torch.no_grad()
    def scores(
        self, image: Tensor, size: Sequence[int] | None = None, short_side: int | None = None
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Block by block, the mask's rows and columns and their (rows, columns, classes) logits, on the device."""
        scene = Scene(TensorImage(image), self.preprocessing)
        factor = short_side / min(scene.size) if short_side else self.chooser.choose(scene.size).factor
        views = self._views(scene, factor, size or scene.size)
        for rows, columns in self._blocks(views, size or scene.size):
            yield rows, columns, _combined(views, rows, columns)

    @torch.no_grad()
    def windows(self, image: OpenImage, name: str, with_probabilities: bool = False) -> Iterator[MaskWindow]:
        """The mask of an image of any size, as squares of RASTER_TILE on a grid. `name` is for the log."""
        scene, scale = Scene(image, self.preprocessing), self.chooser.choose(image.size, image)
        self.chooser.tell(name, scene.size, scale, self.chooser.tile_for(self._scaled(scene, scale.factor)))
        views = self._views(scene, scale.factor, scene.size)
        for rows, strip in self._bands(views, scene.size, RASTER_TILE):
            missing = scene.missing(rows, strip)
            for columns in _parts(strip, RASTER_TILE):
                window = self._window(views, rows, columns, with_probabilities)
                if missing is not None:
                    gaps = missing[:, _within(columns, strip)]
                    window.classes[gaps] = NO_DATA
                    if window.probabilities is not None:
                        window.probabilities[:, gaps] = np.nan
                yield window

    def score_tiles(
        self, scene: Scene, size: Size, mirrored: bool, rows: slice, spans: list[slice]
    ) -> Iterator[Tensor]:
        """The logits of a row of tiles, whose bounds count cells of `stride` pixels. With no data they are zeros."""
        pixel_rows, *pixel_spans = (slice(each.start * self.stride, each.stop * self.stride) for each in (rows, *spans))
        blank = torch.zeros((), device=self.device).expand(_length(rows), _length(spans[0]), self.classes)
        # The last tile may end within a cell, and so have another shape.
        for shape, alike in groupby(scene.tiles(size, pixel_rows, pixel_spans), lambda tile: getattr(tile, "shape", 0)):
            while batch := list(islice(alike, self.batch_size)):
                yield from (
                    self._logits(torch.stack(cast(list[Tensor], batch)), mirrored) if shape else [blank] * len(batch)
                )

    def _window(self, views: list["_View"], rows: slice, columns: slice, with_probabilities: bool) -> MaskWindow:
        classes = torch.empty(
            _length(rows), _length(columns), dtype=torch.int16 if self.classes <= 2**15 else torch.int32
        )
        probabilities = torch.empty(self.classes, *classes.shape) if with_probabilities else None
        for down, across in product(_parts(rows, self._block_side), _parts(columns, self._block_side)):
            at = _within(down, rows), _within(across, columns)
            if probabilities is None:
                classes[at] = _best(views, down, across)
            else:
                logits = _combined(views, down, across)
                classes[at], probabilities[:, at[0], at[1]] = logits.max(2).indices, logits.softmax(2).permute(2, 0, 1)
        return MaskWindow(rows, columns, classes.numpy(), None if probabilities is None else probabilities.numpy())

    def _blocks(self, views: list["_View"], size: Sequence[int]) -> Iterator[tuple[slice, slice]]:
        for rows, strip in self._bands(views, size, self._block_side):
            yield from product([rows], _parts(strip, self._block_side))

    def _bands(self, views: list["_View"], size: Sequence[int], side: int) -> Iterator[tuple[slice, slice]]:
        """The rows and columns of each part of the mask in turn, once the views hold its logits."""
        height, width = size
        # Tiles on a border between strips run twice, so a strip is never less than two tiles wide.
        scores = sum((view.tile[0] + view.shape[0] * side / height) * view.shape[1] for view in views) * self.classes
        most = max(view.shape[1] // (2 * view.tile[1]) for view in views)
        strips = max(min(math.ceil(scores / MAX_BUFFERED_SCORES), most), 1)
        for strip in _parts(slice(0, width), side * math.ceil(width / strips / side)):
            for view in views:
                view.start(strip)
            for rows in _parts(slice(0, height), side):
                for view in views:
                    view.band.read(view.down.source(rows))
                yield rows, strip

    def _logits(self, tiles: Tensor, mirrored: bool) -> Tensor:
        x = normalize(tiles.to(self.device), self.preprocessing).to(self.dtype)
        x = x.flip(3) if mirrored else x
        logits = (self.model(x, coarse=True) if self.stride > 1 else self.model(x)).float()
        if not logits.sum().isfinite():
            raise InferenceError(NOT_FINITE)
        return (logits.flip(3) if mirrored else logits).permute(0, 2, 3, 1)

    def _scaled(self, scene: Scene, factor: float) -> Size:
        return usual_size(self.preprocessing, scene.size, factor)

    def _views(self, scene: Scene, factor: float, size: Sequence[int]) -> list["_View"]:
        tile = self.chooser.tile_for(self._scaled(scene, factor))
        return [
            _View(self, scene, self._scaled(scene, factor * extra), tile, mirrored, size)
            for extra in self.scales
            for mirrored in (False, True)[: 1 + self.flip]
        ]


class _View:
    """The logits of an image at one scale, mirrored or not. `shape` and `tile` count cells of `stride` pixels."""

    def __init__(
        self, owner: Segmenter, scene: Scene, scaled: Size, tile: Size | None, mirrored: bool, size: Sequence[int]
    ) -> None:
        self.score = partial(owner.score_tiles, scene, scaled, mirrored)
        rows, columns, *most = (-(-side // owner.stride) for side in (*scaled, *(tile or scaled)))
        self.shape, self.tile = (rows, columns), (min(most[0], rows), min(most[1], columns))
        steps = (self.shape, scaled, size) if getattr(owner.model.config, "resize_twice", False) else (self.shape, size)
        self.down, self.across = (AxisResizer(lengths, owner.device) for lengths in zip(*steps, strict=True))

    def start(self, strip: slice) -> None:
        self.band = BlendedStrip(self.score, self.shape, self.tile, self.across.source(strip))

    def cells(self, rows: slice, columns: slice) -> Tensor:
        """The logits that this block of the mask is made from."""
        return self.band.read(self.down.source(rows))[:, _within(self.across.source(columns), self.band.columns)]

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


def _length(span: slice) -> int:
    return span.stop - span.start


def _within(span: slice, outer: slice) -> slice:
    return slice(span.start - outer.start, span.stop - outer.start)
