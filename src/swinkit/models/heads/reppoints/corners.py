"""Heat maps of boxes' corners, by corner pooling (Law and Deng 2018), and moving boxes onto their peaks."""

import torch
from torch import Tensor, nn

from swinkit.models.heads.layers import init_small_weights
from swinkit.models.heads.reppoints.bifpn import conv_norm
from swinkit.models.heads.reppoints.cells import Cells

_EXPORTED_DOUBLINGS = 13  # enough for maps of 8,192 cells a side


class CornerBranch(nn.Module):
    """For top-left or bottom-right corners, three channels: a logit, and an offset (x, y) in strides."""

    def __init__(self, width: int, pooled_width: int, top_left: bool) -> None:
        super().__init__()
        self.top_left = top_left
        self.vertical, self.horizontal = conv_norm(width, pooled_width, 3), conv_norm(width, pooled_width, 3)
        self.pooled, self.shortcut = conv_norm(pooled_width, width, 3), conv_norm(width, width, 1)
        self.mix = conv_norm(width, width, 1)
        self.output = nn.Conv2d(width, 3, 3, padding=1)
        init_small_weights(self.output, 0.01, prior=0.01)
        assert self.output.bias is not None
        nn.init.zeros_(self.output.bias[1:])

    def forward(self, x: Tensor) -> Tensor:
        pooled = corner_pool(self.vertical(x).relu(), self.horizontal(x).relu(), self.top_left)
        return self.output(self.mix((self.pooled(pooled) + self.shortcut(x)).relu()).relu())


def corner_pool(vertical: Tensor, horizontal: Tensor, top_left: bool) -> Tensor:
    """A corner often lies off its object, so it looks along the box's two edges.

    For a top-left corner, this is the maximum of `vertical` from each cell down, plus that of `horizontal` from
    each cell to the right. For a bottom-right one, it is up and to the left. The maps are NCHW.
    """
    vertical, horizontal = vertical.permute(0, 2, 3, 1), horizontal.permute(0, 2, 3, 1)
    return (_running_max(vertical, 1, top_left) + _running_max(horizontal, 2, top_left)).permute(0, 3, 1, 2)


def _running_max(x: Tensor, axis: int, from_end: bool) -> Tensor:
    if not torch.compiler.is_exporting():
        return x.flip(axis).cummax(axis).values.flip(axis) if from_end else x.cummax(axis).values
    # ONNX has no running maximum. Each step here doubles the run of cells that a value covers.
    side = x.shape[axis]
    steps = side.bit_length() if isinstance(side, int) else _EXPORTED_DOUBLINGS
    shifts = torch.tensor([2**step if from_end else -(2**step) for step in range(steps)], device=x.device)
    for others in (torch.arange(side, device=x.device) + shifts[:, None]).clamp(0, side - 1):
        x = torch.maximum(x, x.index_select(axis, others))
    return x


def snap_to_corners(boxes: Tensor, images: Tensor, at: Tensor, cells: Cells, corners: Tensor) -> Tensor:
    """Move each box's two corners to the likeliest of the 2 x 2 cells around them, plus that cell's offset.

    `corners` (B, cells, 2, 3) holds the two branches' outputs, and `at` the cell that found each box. Boxes of the
    second and third levels use the finest level's heat maps, and coarser ones the second's. The finest's stay put.
    """
    levels, kinds = cells.levels[at], torch.arange(2, device=boxes.device)
    nearby, _ = cells.around(boxes.unflatten(1, (2, 2)), (levels > 2).long())
    rows = images[:, None, None] * corners.shape[1] + nearby
    outputs = corners.flatten(0, 2)[2 * rows + kinds[:, None]]  # (N, 2, 4, 3)
    candidates = cells.to_pixels(nearby, outputs[..., None, 1:])[..., 0, :]
    best = outputs[..., :1].argmax(2, keepdim=True).expand(-1, -1, -1, 2)
    return torch.where(levels[:, None] > 0, candidates.gather(2, best).flatten(1), boxes)
