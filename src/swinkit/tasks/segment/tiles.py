"""A map of class scores too large to hold: overlapping tiles, blended, and read from the top down."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from swinkit.tasks.scale import tile_spans

# Takes a row of tiles, as the rows and each tile's columns, and gives each tile's (rows, columns, classes) scores.
ScoreTiles = Callable[[slice, list[slice]], Iterator[Tensor]]


def cover(length: int, tile: int) -> list[tuple[slice, Tensor]]:
    """Evenly spread tiles along one axis, with weights that fall from each tile's middle and sum to 1 everywhere."""
    spans = tile_spans(length, tile)
    rising = torch.arange(min(tile, length)) + 0.5
    tent, total = torch.minimum(rising, rising.flip(0)), torch.zeros(length)
    for span in spans:
        total[span] += tent
    return [(span, tent / total[span]) for span in spans]


class BlendedStrip:
    """Some columns of a map. It holds about one row of tiles, so a read may not start above the one before."""

    def __init__(self, score: ScoreTiles, shape: tuple[int, int], tile: tuple[int, int], columns: slice) -> None:
        self.score, self.columns = score, columns
        self.waiting = deque(cover(shape[0], tile[0]))
        across = cover(shape[1], tile[1])
        self.across = [pair for pair in across if pair[0].start < columns.stop and pair[0].stop > columns.start]
        self.top, self.held = 0, torch.empty(0)

    def read(self, rows: slice) -> Tensor:
        """(rows, columns, classes)."""
        while self.waiting and self.waiting[0][0].start < rows.stop:
            span, weights = self.waiting.popleft()
            top = min(rows.start, span.start)
            self.top, self.held = top, self.held[top - self.top :].clone()  # the finished rows go before new ones come
            self._add(span, weights)
        return self.held[rows.start - self.top : rows.stop - self.top]

    def _add(self, rows: slice, down: Tensor) -> None:
        left, right = self.columns.start, self.columns.stop
        tiles = self.score(rows, [span for span, _ in self.across])
        for index, ((span, across), scores) in enumerate(zip(self.across, tiles, strict=True)):
            if index == 0:
                kept, self.held = self.held, scores.new_zeros(rows.stop - self.top, right - left, scores.shape[2])
                if len(kept):
                    self.held[: len(kept)] = kept
            start, stop = max(span.start, left), min(span.stop, right)
            inside = slice(start - span.start, stop - span.start)
            weights = torch.outer(down, across[inside])[..., None].to(scores.device)
            self.held[rows.start - self.top :, start - left : stop - left].addcmul_(scores[:, inside], weights)


class AxisResizer:
    """Linear resizing along one axis, as `interpolate` does it, through each of `lengths`, a part at a time."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.steps = [_ResizingStep(old, new, device) for old, new in pairwise(lengths) if old != new]

    def source(self, part: slice) -> slice:
        """The old positions that these new ones are made from."""
        return self._parts(part)[0]

    def __call__(self, x: Tensor, axis: int, part: slice) -> Tensor:
        """`x` is (rows, columns, classes), and holds just `source(part)` along the axis."""
        for step, own in zip(self.steps, self._parts(part)[1:], strict=True):
            x = step(x, axis, own)
        return x

    def _parts(self, part: slice) -> list[slice]:
        """What is needed at each length."""
        parts = [part]
        for step in reversed(self.steps):
            parts.insert(0, step.source(parts[0]))
        return parts


class _ResizingStep:
    def __init__(self, old: int, new: int, device: torch.device) -> None:
        at = ((torch.arange(new, dtype=torch.float64) + 0.5) * (old / new) - 0.5).clamp(0, old - 1)
        self.share = at.frac().float().to(device)
        self.low, self.high = at.floor().long(), at.ceil().long()

    def source(self, part: slice) -> slice:
        return slice(int(self.low[part.start]), int(self.high[part.stop - 1]) + 1)

    def __call__(self, x: Tensor, axis: int, part: slice) -> Tensor:
        first = self.low[part.start]
        low, high = (x.index_select(axis, (ends[part] - first).to(x.device)) for ends in (self.low, self.high))
        return low.lerp_(high, self.share[part].view(-1, *[1] * (2 - axis)))
