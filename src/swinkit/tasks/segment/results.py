"""A segmenter's answer for one image, and how its classes are named, coloured and stored."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image

from swinkit.data.geo import Georeference, raster_writer
from swinkit.data.readers.base import Size
from swinkit.models.network import Network
from swinkit.tasks.drawing import Colour, colour_of
from swinkit.tasks.matching import unique_names
from swinkit.tasks.segment.masks import NO_DATA, PackedMask, Sink
from swinkit.weights.checkpoint import names_of_head


@dataclass(frozen=True)
class Segmentation:
    path: str | None  # None for an image given in memory
    mask: str | None = None  # the file that the mask was written to
    pixels: dict[str, int] = field(default_factory=dict)  # of each class that is present, most first
    packed: PackedMask | None = field(default=None, repr=False, compare=False)
    error: str | None = None  # why the image has no mask
    probabilities: str | None = None  # the file that they were written to

    @cached_property
    def array(self) -> np.ndarray | None:
        """(H, W) class indices, or NO_DATA. It takes memory only once it is asked for."""
        return self.packed.array() if self.packed else None

    @property
    def areas(self) -> dict[str, float]:
        """Each class's share of the pixels that hold data."""
        total = sum(self.pixels.values())
        return {label: count / total for label, count in self.pixels.items()}

    def to_dict(self) -> dict[str, Any]:
        """The object that `predict --json` prints."""
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        found = {"path": self.path, "mask": self.mask, "areas": self.areas}
        return found | {"probabilities": self.probabilities} if self.probabilities else found


@dataclass(frozen=True)
class Classes:
    """For each class a unique name, its value in a mask file, and its colour."""

    names: tuple[str, ...]
    values: tuple[int, ...]
    colours: tuple[Colour, ...]

    @classmethod
    def of(cls, model: Network, count: int | None = None) -> "Classes":
        """`count` is the number of classes, where the model's last layer has been replaced."""
        indices = range(count or model.config.num_classes)
        labels, ids = (
            names_of_head(names, model.config.num_classes, len(indices)) or tuple(map(str, indices))
            for names in (model.labels, model.label_ids)
        )
        classes = cls.named(labels, ids)
        palette = tuple(model.palette or ())
        return replace(classes, colours=palette) if len(palette) == len(labels) else classes

    @classmethod
    def named(cls, labels: Sequence[str], ids: Sequence[str]) -> "Classes":
        """Ids that are numbers or colours came from the training masks, and become the values or colours here."""
        indices = range(len(labels))
        values, colours = tuple(indices), tuple(map(colour_of, indices))
        if all(re.fullmatch("#[0-9a-fA-F]{6}", each) for each in ids):
            colours = tuple((red, green, blue) for red, green, blue in (bytes.fromhex(each[1:]) for each in ids))
        elif len({int(each) for each in ids if each.isdecimal() and int(each) < 2**16}) == len(ids):
            values = tuple(map(int, ids))
        return cls(unique_names(labels), values, colours)

    def ranked(self, counts: np.ndarray) -> dict[str, int]:
        """The count of each class that is present, most first."""
        return {self.names[index]: int(counts[index]) for index in np.argsort(-counts, kind="stable") if counts[index]}

    @cached_property
    def stored_values(self) -> np.ndarray:
        """Each class's value in a file. The extra last entry, at index NO_DATA, is the highest unused value."""
        taken = set(self.values)
        dtype = np.min_scalar_type(max(*taken, len(taken)))
        nodata = next(value for value in range(np.iinfo(dtype).max, -1, -1) if value not in taken)
        return np.array([*self.values, nodata], dtype)

    def write_png(self, path: Path, mask: PackedMask, has_gaps: bool) -> None:
        """With a palette, unless the values need 16 bits or are plain black and white."""
        values = self.stored_values if has_gaps else np.array(self.values, np.min_scalar_type(max(self.values)))
        image = Image.fromarray(mask.array(values))
        if image.mode == "L" and (has_gaps or set(self.values) != {0, 255}):
            palette = np.zeros((256, 3), np.uint8)
            palette[list(self.values)] = self.colours
            image.putpalette(palette.tobytes())
        if has_gaps:
            image.info["transparency"] = int(values[NO_DATA])
        image.save(path)

    @contextmanager
    def mask_writer(self, path: Path, size: Size, georeference: Georeference | None) -> Iterator[Sink]:
        """A GeoTIFF of one band, with a colour table."""
        values, colours = self.stored_values, dict(zip(self.values, self.colours, strict=True))
        with raster_writer(path, size, georeference, values.dtype, int(values[NO_DATA]), colours=colours) as write:
            yield lambda window: write(window.rows, window.columns, values[window.classes[None]])

    @contextmanager
    def probability_writer(self, path: Path, size: Size, georeference: Georeference | None) -> Iterator[Sink]:
        """A GeoTIFF with a named band for each class."""
        with raster_writer(path, size, georeference, np.dtype(np.float32), np.nan, band_names=self.names) as write:
            yield lambda window: write(window.rows, window.columns, cast(np.ndarray, window.probabilities))
