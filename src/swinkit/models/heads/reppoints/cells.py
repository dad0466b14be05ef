"""The cells of all levels as one list, and bilinear sampling from it, which makes a deformable convolution."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from swinkit.models.heads.detection.boxes import anchors_of


class Cells:
    """Level by level, and row by row, as `per_anchor` lists them. Points are (x, y) in the image's pixels."""

    def __init__(self, maps: Sequence[Tensor], strides: Sequence[float]) -> None:
        def constant(value: int) -> Tensor:  # unlike torch.tensor, this keeps a size dynamic in an export
            return maps[0].new_full((), value, dtype=torch.int64)

        centres = [anchors_of(x, stride, 0)[:, :2] for x, stride in zip(maps, strides, strict=True)]
        # For each level:
        self.counts = [own.shape[0] for own in centres]
        self.strides = centres[0].new_tensor(strides)
        self.sides = torch.stack([constant(x.shape[axis]) for x in maps for axis in (3, 2)]).view(-1, 2)
        self.starts = torch.stack([constant(sum(self.counts[:level])) for level in range(len(maps))])
        # For each cell:
        self.centres = torch.cat(centres)
        self.levels = torch.cat([self.starts.new_full((count,), level) for level, count in enumerate(self.counts)])

    def to_pixels(self, at: Tensor, offsets: Tensor) -> Tensor:
        """Points (..., points, 2), from their offsets, in strides, from the centres of the cells `at` (...)."""
        return self.centres[at][..., None, :] + offsets * self.strides[self.levels[at]][..., None, None]

    def around(self, points: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
        """The 2 x 2 cells around each of `points` (N, P, 2) on its row's level, and their bilinear weights (N, P, 4).

        A cell that would lie outside the map is the nearest one inside, with a weight of 0.
        """
        positions = points / self.strides[levels][:, None, None] - 0.5
        before, sides = positions.detach().floor(), self.sides[levels][:, None, :, None]
        fractions = positions - before
        wanted = torch.stack((before, before + 1), 3).long()  # (N, P, x and y, before and after)
        inside = torch.minimum(wanted.clamp(min=0), sides - 1)
        across, down = (torch.stack((1 - fractions, fractions), 3) * (wanted == inside)).unbind(2)
        columns, rows = inside.unbind(2)
        row_starts = self.starts[levels][:, None, None] + rows * sides[:, :, 0]
        cells, weights = row_starts[..., None] + columns[..., None, :], down[..., None] * across[..., None, :]
        return cells.flatten(2), weights.flatten(2)

    def sample(self, features: Tensor, images: Tensor, at: Tensor, offsets: Tensor) -> Tensor:
        """`features` (B, cells, C) at `offsets` (N, P, 2) from the cells `at` of `images`, as (N, P * C).

        A linear layer on this is a deformable convolution. Unlike torchvision's, it can leave cells out and can be
        exported, and on a CPU it is several times faster.
        """
        cells, weights = self.around(self.to_pixels(at, offsets), self.levels[at])
        rows, table = cells + images[:, None, None] * features.shape[1], features.flatten(0, 1)
        if torch.compiler.is_exporting() or not len(rows):  # ONNX would loop over embedding_bag's rows
            taps = [table[rows[..., tap]] * weights[..., tap, None] for tap in range(4)]
            return (taps[0] + taps[1] + taps[2] + taps[3]).flatten(1)
        sums = F.embedding_bag(rows.flatten(0, 1), table, mode="sum", per_sample_weights=weights.flatten(0, 1))
        return sums.view(len(rows), -1)
