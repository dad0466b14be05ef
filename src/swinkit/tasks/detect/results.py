"""A detector's answer for one image."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from swinkit.data.objects import rle


@dataclass(frozen=True)
class Box:
    label: str
    index: int
    score: float
    xyxy: tuple[float, float, float, float]  # left, top, right and bottom, in the upright image's pixels
    mask: rle.Rle | None = field(default=None, repr=False)  # COCO's RLE of the whole image, if the model gives masks

    def mask_array(self) -> np.ndarray | None:
        """Booleans, of the image's height and width."""
        return None if self.mask is None else rle.decode(self.mask).view(bool)

    def to_dict(self) -> dict[str, Any]:
        box = {"label": self.label, "index": self.index, "score": self.score, "xyxy": list(self.xyxy)}
        return box if self.mask is None else {**box, "mask": self.mask}


@dataclass(frozen=True)
class Detection:
    path: str | None  # None for an image given in memory
    boxes: tuple[Box, ...] = ()  # best first
    error: str | None = None  # why the image could not be read

    def to_dict(self) -> dict[str, Any]:
        """The object that `predict --json` prints."""
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        return {"path": self.path, "boxes": [box.to_dict() for box in self.boxes]}
