"""One image's explanation. It holds grids of tokens, and makes an array of the photo's size when one is asked for."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from swinkit.explaining.frame import Box, Frame
from swinkit.explaining.probe import BlockAttention, Grid


class Attention:
    """What the chosen pixel's token attends to in one block of a Swin, averaged over the heads."""

    def __init__(self, attention: BlockAttention, frame: Frame, window: Box) -> None:
        self.stage, self.block, self.shifted = attention.stage, attention.block, any(attention.shifts)
        self.window = window  # the token's window, in the photo's pixels
        self.weights = attention.weights.values  # one for each token of the stage; any shortfall from 1 went to padding
        self._grid, self._frame = attention.weights, frame

    @cached_property
    def map(self) -> np.ndarray:
        """The weight of each pixel's token."""
        return self._frame.spread(self._grid, smooth=False)

    def __repr__(self) -> str:
        return f"Attention(stage={self.stage}, block={self.block}, shifted={self.shifted}, window={self.window})"


@dataclass(frozen=True, eq=False)
class Explanation:
    """Maps are float32 (height, width) of the upright photo, from 0 to 1, and 0 outside `seen`."""

    path: str | None  # None for an image given in memory
    label: str | None = None
    index: int | None = None
    score: float | None = None
    peak: tuple[int, int] | None = None  # the hottest pixel (x, y); None if the heat map is all zeros
    seen: Box | None = None  # the part of the photo that the model got
    attention: tuple[Attention, ...] = field(default=(), repr=False)  # of each block, if a pixel was chosen
    pictures: tuple[str, ...] = ()  # the files that were written
    error: str | None = None  # why there is no explanation
    _frame: Frame | None = field(default=None, repr=False)
    _heat: Grid | None = field(default=None, repr=False)
    _rollout: Grid | None = field(default=None, repr=False)

    @cached_property
    def heat_map(self) -> np.ndarray | None:
        """Grad-CAM for `label`."""
        return scale_to_peak(self._frame.spread(self._heat)) if self._frame and self._heat else None

    @cached_property
    def rollout(self) -> np.ndarray | None:
        """A ViT's attention rollout, which is the same for every class."""
        return scale_to_peak(self._frame.spread(self._rollout)) if self._frame and self._rollout else None

    def to_dict(self) -> dict[str, Any]:
        """The object that `explain --json` prints."""
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        return {
            "path": self.path,
            "label": self.label,
            "index": self.index,
            "score": self.score,
            "peak": self.peak and list(self.peak),
            "seen": self.seen and [round(edge, 2) for edge in self.seen],
            "pictures": list(self.pictures),
        }


def scale_to_peak(values: np.ndarray) -> np.ndarray:
    return values / (values.max() or 1)
