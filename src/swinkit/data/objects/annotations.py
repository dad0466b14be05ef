"""Objects held in a few flat arrays, with their masks still encoded, so that workers can share all of COCO."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from swinkit.data.objects import rle
from swinkit.data.objects.faults import Notice
from swinkit.data.samples import LabelledData, Samples

_COLUMNS = ("boxes", "labels", "areas", "crowd", "difficult", "mask_spans")


def is_background(name: str) -> bool:
    """Whether a class is the one that some tools list for the pixels that no object covers."""
    return name.strip("_").lower() == "background"


@dataclass(frozen=True, eq=False)
class _Columns:
    """One entry per object."""

    boxes: np.ndarray  # (N, 4): left, top, right, bottom, in pixels from the image's corner; never empty or outside
    labels: np.ndarray  # (N,): class indices
    areas: np.ndarray  # (N,): as annotated, else the mask's, else the box's
    crowd: np.ndarray  # (N,): one region that covers many objects
    difficult: np.ndarray  # (N,): Pascal VOC's flag, or COCO's `ignore`
    mask_spans: np.ndarray  # (N, 2): where each mask starts and ends in `packed`
    packed: bytes | bytearray = field(repr=False)  # all masks, concatenated in the order of the file

    @property
    def has_mask(self) -> np.ndarray:
        return self.mask_spans[:, 1] > self.mask_spans[:, 0]

    def _select_columns(self, which: Any) -> dict[str, Any]:
        return {name: getattr(self, name)[which].copy() for name in _COLUMNS}


@dataclass(frozen=True, eq=False)
class Objects(_Columns):
    """The objects of one image."""

    size: tuple[int, int]  # the image's height and width
    complete: tuple[int, ...] | None = None  # if only some classes have every object annotated here, those classes

    def __len__(self) -> int:
        return len(self.boxes)

    def select(self, which: Any) -> "Objects":
        """The objects that a mask, a slice or some indices pick."""
        return replace(self, **self._select_columns(which))

    def rle(self, index: int) -> rle.Rle | None:
        start, end = self.mask_spans[index].tolist()
        return rle.unpack(bytes(self.packed[start:end]), self.size) if end > start else None

    def masks(self) -> np.ndarray:
        """Zeros and ones, (N, H, W). An object that has only a box gets zeros."""
        masks = np.zeros((len(self), *self.size), np.uint8)
        for index in range(len(self)):
            if encoded := self.rle(index):
                masks[index] = rle.decode(encoded)
        return masks


@dataclass(frozen=True, eq=False)
class Annotations(_Columns):
    """The objects of every image. An image is identified by its row: `samples.rows[index]`."""

    starts: np.ndarray  # (images + 1,): where each image's objects start
    sizes: np.ndarray  # (images, 2): the height and width at which each was annotated
    image_ids: np.ndarray  # (images,): each id as JSON text, since it may be a number or a string
    numberings: np.ndarray  # (images,): which row of `category_ids` applies to each
    category_ids: tuple[tuple[int | str, ...], ...]  # the id of each class, in each file that numbers them
    complete: dict[int, tuple[int, ...]]  # `Objects.complete`, by row
    ignored_rotations: dict[int, int]  # by row, the EXIF orientation of a photo that was annotated without it

    def objects(self, row: int) -> Objects:
        columns = self._select_columns(slice(self.starts[row], self.starts[row + 1]))
        masks = [self.packed[start:end] for start, end in columns["mask_spans"].tolist()]
        ends = np.cumsum([0, *map(len, masks)])
        columns["mask_spans"] = np.c_[ends[:-1], ends[1:]]
        height, width = self.sizes[row].tolist()
        return Objects(**columns, packed=b"".join(masks), size=(height, width), complete=self.complete.get(row))

    def within(self, rows: np.ndarray) -> np.ndarray:
        """Booleans, (N,): which objects lie in these images."""
        return np.isin(np.arange(len(self.sizes)), rows).repeat(np.diff(self.starts))

    def image_id(self, row: int) -> int | str:
        """The data's own id, which is unique only within its file."""
        return json.loads(self.image_ids[row])

    def category_id(self, row: int, label: int) -> int | str:
        """The id that a class has in the file that lists this image."""
        return self.category_ids[self.numberings[row]][label]


class Region(NamedTuple):
    """A part of an image that is marked as background or as unlabelled. It is no object, and only segmenters use it."""

    mask: bytes
    is_ignored: bool


@dataclass(frozen=True)
class ObjectDataset(LabelledData):
    annotations: Annotations
    format: str
    dropped: int  # boxes with no area inside their image
    clipped: int  # boxes that reached more than a pixel past its edge
    unusable: dict[int, str]  # by row, why an image will not load, as far as its header shows
    notices: tuple[Notice, ...]  # of all that was mended or left out
    regions: dict[int, list[Region]]  # by row
    images: Samples  # every row, also those in no split
