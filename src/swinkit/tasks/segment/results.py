"""A segmenter's answer for one image, and how its classes are named, coloured and stored."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from swinkit.data.geo import Georeference, write_geotiff
from swinkit.models.network import Network
from swinkit.tasks.drawing import Colour, colour_of
from swinkit.tasks.matching import unique_names
from swinkit.weights.checkpoint import names_of_head

NO_DATA = -1


@dataclass(frozen=True)
class Segmentation:
    path: str | None  # None for an image given in memory
    mask: str | None = None  # the file that the mask was written to
    pixels: dict[str, int] = field(default_factory=dict)  # of each class that is present, most first
    array: np.ndarray | None = field(default=None, repr=False, compare=False)  # (H, W) class indices, or NO_DATA
    error: str | None = None  # why the image has no mask

    @property
    def areas(self) -> dict[str, float]:
        """Each class's share of the pixels that hold data."""
        total = sum(self.pixels.values())
        return {label: count / total for label, count in self.pixels.items()}

    def to_dict(self) -> dict[str, Any]:
        """The object that `predict --json` prints."""
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        return {"path": self.path, "mask": self.mask, "areas": self.areas}

    def __getstate__(self) -> dict[str, Any]:
        """Compressed, since `predict` keeps a whole folder's results on disk."""
        if (array := self.array) is None:
            return self.__dict__
        return {**self.__dict__, "array": (zlib.compress(array.tobytes(), 1), array.dtype, array.shape)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if state["array"] is not None:
            packed, dtype, shape = state["array"]
            self.__dict__["array"] = np.frombuffer(zlib.decompress(packed), dtype).reshape(shape).copy()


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
        return cls.named(labels, ids)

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

    def count(self, mask: np.ndarray) -> dict[str, int]:
        """The pixels of each class that is present, most first."""
        counts = np.zeros(len(self.names), np.int64)
        for part in np.array_split(mask.ravel(), mask.size // 2**22 + 1):  # bincount copies its input to 64 bits
            counts += np.bincount(part[part != NO_DATA], minlength=len(counts))
        return {self.names[index]: int(counts[index]) for index in np.argsort(-counts, kind="stable") if counts[index]}

    def write_png(self, path: Path, mask: np.ndarray) -> None:
        """With a palette, unless the values need 16 bits or are plain black and white."""
        image = Image.fromarray(np.array(self.values, np.min_scalar_type(max(self.values)))[mask])
        if image.mode == "L" and set(self.values) != {0, 255}:
            palette = np.zeros((256, 3), np.uint8)
            palette[list(self.values)] = self.colours
            image.putpalette(palette.tobytes())
        image.save(path)

    def write_geotiff(self, path: Path, mask: np.ndarray, georeference: Georeference) -> None:
        """The no-data value is the highest one that no class has."""
        taken = set(self.values)
        dtype = np.min_scalar_type(max(*taken, len(taken)))
        nodata = next(value for value in range(np.iinfo(dtype).max, -1, -1) if value not in taken)
        band = np.array([*self.values, nodata], dtype)[mask]  # NO_DATA picks the last
        write_geotiff(path, band, georeference, nodata, dict(zip(self.values, self.colours, strict=True)))
