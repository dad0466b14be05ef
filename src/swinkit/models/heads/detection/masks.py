"""Instance masks (He et al. 2017): the head, its targets, and pasting its output into the image."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import roi_align

from swinkit.models.heads.layers import convolutions, init_small_weights

MASK_SIDE = 28  # of a predicted mask, in cells. Its features are pooled at half of that


class MaskHead(nn.Module):
    def __init__(self, width: int, convs: int, norm: bool, num_classes: int) -> None:
        super().__init__()
        self.convs = convolutions(width, convs, norm)
        self.upsample = nn.ConvTranspose2d(width, width, 2, 2)
        self.logits = nn.Conv2d(width, num_classes, 1)
        if norm:  # the norm cancels the weights' scale, and smaller weights learn faster in a short run
            for weight in self.convs.parameters():
                if weight.ndim > 1:
                    nn.init.normal_(weight, std=(3 * weight[0].numel()) ** -0.5)
        nn.init.normal_(self.upsample.weight, std=0.5 / math.sqrt(width))
        init_small_weights(self.logits, 0.5 / math.sqrt(width))

    def forward(self, pooled: Tensor, labels: Tensor) -> Tensor:
        """(N, 28, 28) logits of each region's own class, from (N, C, 14, 14)."""
        logits = self.logits(F.relu(self.upsample(self.convs(pooled))))
        return logits[torch.arange(labels.shape[0], device=labels.device), labels].float()


def crop_masks(masks: Tensor, objects: Tensor, boxes: Tensor) -> Tensor:
    """(N, 28, 28): how much of each cell of each box is covered by that box's object, an index into `masks`."""
    needed, rows = objects.unique(return_inverse=True)
    regions = torch.cat((rows[:, None].float(), boxes), 1)
    return roi_align((masks[needed, None] != 0).float(), regions, MASK_SIDE, aligned=True)[:, 0]


def paste_masks(masks: Tensor, boxes: Tensor, size: tuple[int, int]) -> Tensor:
    """Probabilities (N, M, M) over `boxes`, as bool (N, height, width).

    torchvision's pasting rounds each box to whole pixels first, which costs small objects their outlines.
    """
    pasted = torch.zeros(len(masks), *size, dtype=torch.bool, device=masks.device)
    for out, mask, box in zip(pasted, masks, boxes.tolist(), strict=True):
        rows, columns, inside = paste_in_box(mask, box, size)
        out[rows, columns] = inside
    return pasted


def paste_in_box(mask: Tensor, box: Sequence[float], size: tuple[int, int]) -> tuple[slice, slice, Tensor]:
    """The image's rows and columns that a box touches, and the mask there."""
    left, top, right, bottom = box
    with torch.autocast(mask.device.type, enabled=False):
        rows, down = _bilinear(top, bottom, size[0], mask)
        columns, across = _bilinear(left, right, size[1], mask)
        return rows, columns, down @ mask.float() @ across.T >= 0.5


def _bilinear(start: float, end: float, limit: int, mask: Tensor) -> tuple[slice, Tensor]:
    """The pixels from `start` to `end` along one axis, and the weight (pixels, M) that each gives each cell."""
    first = max(math.floor(start), 0)
    last = max(min(math.ceil(end), limit), first)
    at = (torch.arange(first, last, device=mask.device) + 0.5 - start) / (end - start) * len(mask) - 0.5
    return slice(first, last), (1 - (at[:, None] - torch.arange(len(mask), device=mask.device)).abs()).clamp(min=0)
